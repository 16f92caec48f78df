"""Compares a plan's first run with an eager step from the same state. Neither leaves a trace.

Eager's optimizer is given the plan's gradients, since Adam would magnify the noise in those that are nearly zero.
Only one copy of the weights and optimizer state is kept: the old values, and then the plan's new ones in their place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from opweave.capture.record.recording import Capture
from opweave.ir.program import Program
from opweave.runtime.autocast import without_autocast
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.cuda.graph import CudaGraphProgram, undone
from opweave.runtime.updates import step_only

Tensors = dict[int, torch.Tensor]  # By position among the inputs.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3}  # Of a tensor's norm; in fewer bits, the next.
_LOOSE, _FLOOR = 5e-2, 1e-2
_UPDATE_TOLERANCE = 1e-2  # Of how far a tensor moved.
_PIECE_ELEMENTS = 2**22  # Tensors are compared in float64, a piece at a time.


class Reference(NamedTuple):
    """What a plan is compared with."""

    capture: Capture
    names: Sequence[str]  # Of the graph's inputs.
    run_passes: Callable[[], tuple[Sequence[Any], Tensors]]  # Eagerly, with no update. Gives outputs and gradients.
    optimizers: Sequence[Optimizer]


@dataclass(frozen=True)
class FirstRun:
    gpu: Gpu
    reference: Reference
    program: Program  # With its updates lowered, as are the inputs.
    inputs: Sequence[torch.Tensor]
    parameters: Sequence[Sequence[int]]  # For each batch of updates.
    steps: Sequence[torch.Tensor]

    def difference(self, program: CudaGraphProgram) -> str | None:
        """What differs, if anything does."""
        capture, passes = self.reference.capture, len(self.program.instructions) - len(self.parameters)
        in_pass = replace(self.program, instructions=self.program.instructions[:passes]).written_inputs()
        in_updates = {at for written in self._written_by_updates for at in written}
        results, ours, random_state = self._run(program, sorted({*in_pass, *in_updates}))
        outputs = capture.unpack_outputs(results)
        made = zip(capture.gradient_positions, capture.unpack_gradients(results), strict=True)
        gradients = {at: gradient for at, gradient in made if gradient is not None}
        with undone(self.gpu, [*self._at(in_pass), *self.steps]) as before:
            if problem := self._differing_pass(outputs, gradients):
                return problem
            if not torch.equal(random_state, self.gpu.random_state()):
                return "the random generator's state"
            buffers = {at: old for at, old in zip(in_pass, before, strict=False) if at not in in_updates}
            return self._differing_value(buffers, ours) or self._differing_update(gradients, ours)

    def _run(
        self, program: CudaGraphProgram, written: list[int]
    ) -> tuple[Iterator[torch.Tensor], Tensors, torch.Tensor]:
        """Returns the results, the new values of what is written, and the generator's new state."""
        program.prepare(self.inputs)
        ours = {}
        with undone(self.gpu, self._at(written)) as before:
            results = program.run(self.inputs)
            for at in reversed(written):
                ours[at] = self.inputs[at].detach().clone()
                self.inputs[at].data.copy_(before.pop())
            return iter(results), ours, self.gpu.random_state()

    @cached_property
    def _written_by_updates(self) -> list[list[int]]:
        positions = {ref.buffer: at for at, ref in enumerate(self.program.inputs)}
        updates = self.program.instructions[len(self.program.instructions) - len(self.parameters) :]
        return [[positions[buffer] for buffer in item.writes] for item in updates]

    def _differing_update(self, gradients: Tensors, ours: Tensors) -> str | None:
        for parameters, written in zip(self.parameters, self._written_by_updates, strict=True):
            with undone(self.gpu, self._at(written)) as before:
                with without_autocast():
                    step_only(self.reference.optimizers, [(self.inputs[at], gradients[at]) for at in parameters])
                if problem := self._differing_value(dict(zip(written, before, strict=True)), ours):
                    return problem
        return None

    def _differing_value(self, before: Tensors, ours: Tensors) -> str | None:
        """The inputs hold eager's new values."""
        for at, old in before.items():
            own, expected = ours[at], self.inputs[at]
            rounding = 4 * torch.finfo(own.dtype).eps * _norm(old) if own.is_floating_point() else 0.0
            allowed = max(self._tolerance(own), _UPDATE_TOLERANCE) * _distance(expected, old) + rounding
            if not _is_near(own, expected, allowed):
                return f"the new value of {self._name(at)}"
        return None

    def _at(self, positions: Sequence[int]) -> list[torch.Tensor]:
        return [self.inputs[at] for at in positions]

    def _differing_pass(self, outputs: list[Any], gradients: Tensors) -> str | None:
        expected, found = self.reference.run_passes()
        torch.clear_autocast_cache()
        for own, other in zip(outputs, expected, strict=True):
            if torch.is_tensor(own) and not _is_near(own, other, self._tolerance(own) * _norm(other)):
                return "a result"
        typical = max(map(_norm, found.values()), default=0.0)
        for at, own in gradients.items():
            if not _is_near(own, found[at], self._tolerance(own) * (_norm(found[at]) + _FLOOR * typical)):
                return f"the gradient of {self._name(at)}"
        return None

    def _tolerance(self, tensor: torch.Tensor) -> float:
        return self._loosest_tolerance if tensor.is_floating_point() else 0.0

    @cached_property
    def _loosest_tolerance(self) -> float:
        """Of any type that the program computes in. Autocast inside `loss_fn` shows nowhere else."""
        dtypes = {ref.dtype for ref in self.reference.capture.program.bases().values() if ref.dtype.is_floating_point}
        return max((_TOLERANCES.get(dtype, _LOOSE) for dtype in dtypes), default=0.0)

    def _name(self, position: int) -> str:
        names = self.reference.names
        return (names[position] or "an input") if position < len(names) else "the optimizer's state"


def _norm(tensor: torch.Tensor) -> float:
    return math.hypot(*map(_finite_norm, _pieces(tensor)))


def _distance(tensor: torch.Tensor, other: torch.Tensor) -> float:
    return math.hypot(*(_finite_norm(own - its) for own, its in zip(_pieces(tensor), _pieces(other), strict=True)))


def _finite_norm(piece: torch.Tensor) -> float:
    """Under a gradient scaler, overflow is normal."""
    return float(torch.linalg.vector_norm(piece.nan_to_num(0.0, 0.0, 0.0)))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    for piece in tensor.detach().reshape(-1).split(_PIECE_ELEMENTS):
        yield piece.to(torch.promote_types(piece.dtype, torch.float64))


def _is_near(own: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    alike = own.shape == expected.shape and bool(own.isfinite().all()) == bool(expected.isfinite().all())
    return alike and _distance(own, expected) <= allowed

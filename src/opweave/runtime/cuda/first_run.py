"""Compares a plan's first run with an eager step from the same state. Neither leaves a trace.

Eager's optimizer is given the plan's gradients, since Adam would magnify the noise in those that are nearly zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.recording import Capture
from opweave.capture.traced import TracedGraph
from opweave.rewrites.epilogue import Epilogue
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.cuda.graph import CudaGraphProgram, undone
from opweave.runtime.updates import parameters_of

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 5e-3}  # Of a tensor's norm; in fewer bits, the next.
_LOOSE, _FLOOR = 5e-2, 1e-2
_UPDATE_TOLERANCE = 1e-2  # Of how far a tensor moved.


@dataclass(frozen=True)
class FirstRun:
    gpu: Gpu
    traced: TracedGraph
    args: Sequence[Any]
    capture: Capture
    epilogue: Epilogue
    inputs: Sequence[torch.Tensor]
    written: Sequence[int]  # Among the inputs.
    steps: Sequence[torch.Tensor]
    optimizers: Sequence[Optimizer]

    def difference(self, program: CudaGraphProgram) -> str | None:
        """What differs, if anything does."""
        state = [self.inputs[at] for at in self.written]
        with undone(self.gpu, state):
            results = iter(program.run(self.inputs))
            ours, random_state = [tensor.detach().clone() for tensor in state], self.gpu.random_state()
        outputs = self.capture.unpack_outputs(results)
        gradients = dict(zip(self.capture.gradient_positions, self.capture.unpack_gradients(results), strict=True))
        before = [tensor.detach().clone() for tensor in state]
        with undone(self.gpu, [*state, *self.steps]):
            if problem := self._differing_pass(outputs, gradients):
                return problem
            if not torch.equal(random_state, self.gpu.random_state()):
                return "the random generator's state"
            self._step_optimizers(gradients)
            for at, own, expected, old in zip(self.written, ours, state, before, strict=True):
                rounding = 4 * torch.finfo(own.dtype).eps * _norm(old) if own.is_floating_point() else 0.0
                if not _is_near(
                    own,
                    expected,
                    max(self._tolerance(own), _UPDATE_TOLERANCE) * _norm(_widened(expected) - _widened(old)) + rounding,
                ):
                    return f"the new value of {self._name(at)}"
        return None

    def _differing_pass(self, outputs: list[Any], gradients: dict[int, torch.Tensor]) -> str | None:
        leaves, (loss,) = [self.inputs[at] for at in gradients], self.capture.seeded
        expected = self.traced.run(self.args)
        with torch.autocast(self.gpu.device.type, enabled=False):
            seed = self.inputs[len(self.capture.program.inputs) - 1]
            found = dict(zip(gradients, torch.autograd.grad(expected[loss], leaves, seed), strict=True))
        torch.clear_autocast_cache()
        if self.epilogue.max_norm is not None:
            norm = torch.nn.utils.get_total_norm([found[at] for at in self.epilogue.clipped])
            found |= {
                at: found[at] * (self.epilogue.max_norm / (norm + 1e-6)).clamp(max=1.0) for at in self.epilogue.clipped
            }
        for number, (own, other) in enumerate(zip(outputs, expected, strict=True)):
            if torch.is_tensor(own) and not _is_near(own, other, self._tolerance(own) * _norm(other)):
                return "the loss" if number == loss else "an output"
        typical = max(map(_norm, found.values()))
        for at, own in gradients.items():
            if not _is_near(own, found[at], self._tolerance(own) * (_norm(found[at]) + _FLOOR * typical)):
                return f"the gradient of {self._name(at)}"
        return None

    def _step_optimizers(self, gradients: dict[int, torch.Tensor]) -> None:
        if not self.epilogue.batches:
            return
        for at in self.epilogue.updated:
            self.inputs[at].grad = gradients[at]
        try:
            for optimizer in self.optimizers:
                if any(parameter.grad is not None for parameter in parameters_of([optimizer])):
                    optimizer.step()
        finally:
            for at in self.epilogue.updated:
                self.inputs[at].grad = None

    def _tolerance(self, tensor: torch.Tensor) -> float:
        return self._loosest_tolerance if tensor.is_floating_point() else 0.0

    @cached_property
    def _loosest_tolerance(self) -> float:
        """Of any type that the program computes in. Autocast inside `loss_fn` shows nowhere else."""
        dtypes = {ref.dtype for ref in self.capture.program.bases().values() if ref.dtype.is_floating_point}
        return max(_TOLERANCES.get(dtype, _LOOSE) for dtype in dtypes)

    def _name(self, position: int) -> str:
        return (
            (self.traced.names[position] or "an input")
            if position < len(self.traced.names)
            else "the optimizer's state"
        )


def _norm(tensor: torch.Tensor) -> float:
    """Of its finite part: under a gradient scaler, overflow is normal."""
    return float(torch.linalg.vector_norm(_widened(tensor).nan_to_num(0.0, 0.0, 0.0)))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def _is_near(own: torch.Tensor, expected: torch.Tensor, allowed: float) -> bool:
    alike = own.shape == expected.shape and bool(own.isfinite().all()) == bool(expected.isfinite().all())
    return alike and _norm(_widened(own) - _widened(expected)) <= allowed

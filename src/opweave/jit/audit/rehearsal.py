"""Runs a program dry on a call's real inputs, and keeps a sketch of what it would do to each tensor and gradient.

It needs no more memory than the step: an input is copied only when it is written, and dropped once it is sketched.
Updates are made by the optimizer's own arithmetic, so that later passes see the very weights that eager's will.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.optimizers import OptimizerView, update_by_optimizer
from opweave.capture.record.recording import Capture
from opweave.ir.pieces import GIVEN, Value
from opweave.ir.program import Ref, flat_view, view_of
from opweave.jit.audit.sketches import Sketch
from opweave.rewrites.selfcheck.dataflow import Dataflow, Memory, Operation, perform

_TOLERANCES = {torch.float64: 1e-5, torch.complex128: 1e-5, torch.float32: 2e-3, torch.complex64: 2e-3}
_LOOSE = 5e-2  # For fewer bits, and for how far a tensor has moved.
_FAINT = 1e-3  # Of the largest gradient. A smaller one may be mere noise, which Adam magnifies.


class Rehearsal:
    def __init__(self, capture: Capture, tensors: Sequence[torch.Tensor], compares_gradients: bool) -> None:
        """Use it with private draws. It raises what the operators raise."""
        program, own = capture.program, capture.effects
        self._capture, self._tensors = capture, tensors
        self._flow = Dataflow(program)
        self._positions = dict(pair for stepped in own.stepped for pair in stepped.positions)
        self._view = OptimizerView([effects.optimizers[stepped.optimizer] for stepped in own.stepped])
        self._states: dict[int, dict[str, Any]] = {}  # By position, between two updates of one parameter.
        updates = [item for item in program.instructions if _is_update(item.op)]
        self._updates_left = Counter(self._positions[item.args[0].buffer] for item in updates)
        self._step_gradients: dict[int, float] = {}  # By position: the norm of what its update was given.
        dtypes = {ref.dtype for ref in program.bases().values() if ref.dtype.is_floating_point or ref.dtype.is_complex}
        self.tolerance = max((_TOLERANCES.get(dtype, _LOOSE) for dtype in dtypes), default=0.0)
        self._before = list(map(Sketch.of, tensors))
        self._expected: dict[Ref, Sketch] = {}
        self._new_values, gradients = self._results_to_sketch()
        self._new_gradients = gradients if compares_gradients else {}
        inputs: list[Any] = [*tensors, *(tensors[position].grad for position in own.carried)]
        inputs += [
            torch.ones(ref.sizes, dtype=ref.dtype, device="cpu") for ref in program.inputs[-1:] if capture.seeded
        ]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):  # The LSTM kernel asks for gradient mode.
            self.outputs = self._run(inputs)

    def _results_to_sketch(self) -> tuple[dict[int, Ref], dict[int, Ref | None]]:
        """By position: where each changed input ends up, and each changed gradient."""
        capture, program, own = self._capture, self._capture.program, self._capture.effects
        values = {at: program.inputs[at] for at in program.written_inputs() if at < len(self._tensors)}
        if own.with_new_data:
            values |= dict(zip(own.with_new_data, program.outputs[-len(own.with_new_data) :], strict=True))
        gradients: dict[int, Ref | None] = dict(zip(own.carried, program.inputs[len(self._tensors) :], strict=False))
        gradients |= {at: parts[0] if parts else None for at, parts in capture.gradients if len(parts) < 2}
        if capture.seeded:  # Such a program's gradients are added to the earlier ones.
            gradients = {at: ref for at, ref in gradients.items() if self._tensors[at].grad is None}
        return values, gradients

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        flow, returned = self._flow, [ref for ref in self._capture.outputs if type(ref) is Ref]
        to_sketch: dict[Value, list[Ref]] = {}
        for ref in filter(None, (*self._new_values.values(), *self._new_gradients.values())):
            to_sketch.setdefault(flow.latest[ref.buffer], []).append(ref)
        uses_left = Counter(value for operation in flow.operations for value in operation.reads.values())
        uses_left.update(flow.latest[ref.buffer] for ref in returned)
        memory: Memory = {}

        def keep(made: Memory) -> None:
            for value, flat in made.items():
                self._expected |= {ref: Sketch.of(view_of(flat, ref)) for ref in to_sketch.get(value, ())}
                if uses_left[value]:
                    memory[value] = flat

        given = zip(flow.program.inputs, inputs, strict=False)
        keep({Value(ref.buffer): flat_view(tensor, ref) for ref, tensor in given})
        for operation in flow.operations:
            reads = operation.reads.values()
            spent = [value for value in reads if uses_left[value] == 1 and value.writer != GIVEN]
            is_update = _is_update(operation.instruction.op)
            keep(self._updated(operation, memory) if is_update else perform(operation, memory, spent))
            for value in reads:
                uses_left[value] -= 1
                if not uses_left[value]:
                    memory.pop(value, None)
        return self._capture.unpack_outputs(view_of(memory[flow.latest[ref.buffer]], ref) for ref in returned)

    def _updated(self, operation: Operation, memory: Memory) -> Memory:
        parameter, gradient = operation.instruction.args[:2]
        position, flat = self._positions[parameter.buffer], memory[operation.reads[parameter.buffer]].clone()
        optimizer, group = self._view.home_of(self._tensors[position])
        state = self._states.pop(position, None)
        if state is None:
            known = optimizer.state.get(self._tensors[position], {})
            state = {key: item.clone() if torch.is_tensor(item) else item for key, item in known.items()}
        given = view_of(memory[operation.reads[gradient.buffer]], gradient)
        self._step_gradients[position] = Sketch.of(given).norm
        with torch.no_grad():
            update_by_optimizer(type(optimizer), view_of(flat, parameter), given.clone(), state, group)
        self._updates_left[position] -= 1
        if self._updates_left[position]:
            self._states[position] = state
        return {operation.makes[parameter.buffer]: flat}

    def difference(self, names: Sequence[str]) -> str | None:
        """After the user's own function has run: what it has left otherwise than the program would have."""
        largest = max((self._expected[ref].norm for ref in self._new_gradients.values() if ref), default=0.0)
        for position, ref in self._new_gradients.items():
            if not self._is_gradient_near(self._tensors[position].grad, ref, largest):
                return f"the gradient of {names[position] or 'an input'}"
        faint = _FAINT * max(self._step_gradients.values(), default=0.0)
        for position, (tensor, before) in enumerate(zip(self._tensors, self._before, strict=True)):
            ref, found = self._new_values.get(position), Sketch.of(tensor)
            rounding = 8 * torch.finfo(tensor.dtype).eps * found.norm if tensor.is_floating_point() else 0.0
            allowed = _LOOSE * found.distance_to(before) + rounding
            is_noise = 0 < self._step_gradients.get(position, faint) < faint
            if not (is_noise or (self._expected[ref] if ref else before).distance_to(found) <= allowed):
                return f"the new value of {names[position] or 'an input'}"
        return None

    def _is_gradient_near(self, gradient: torch.Tensor | None, ref: Ref | None, largest: float) -> bool:
        if gradient is None or ref is None:
            return gradient is None and ref is None
        found = Sketch.of(gradient)
        return self._expected[ref].distance_to(found) <= self.tolerance * (found.norm + _LOOSE * largest)


def _is_update(op: Any) -> bool:
    return op is torch.ops.opweave.update.default

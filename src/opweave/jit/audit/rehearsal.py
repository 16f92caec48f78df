"""Runs a graph dry on a call's real inputs, and keeps a sketch of what it would do to each tensor and gradient.

It needs no more memory than the step: an input is copied only when it is written, and dropped once it is sketched.
Updates are made by the optimizer's own arithmetic, so that later passes see the very weights that eager's will.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.backward_cut import BackwardCut
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.optimizers import OptimizerView, update_by_optimizer
from opweave.capture.record.lineage import has_changed_what_it_saved
from opweave.capture.record.recorder import scratch_for
from opweave.capture.record.recording import Capture
from opweave.ir.pieces import GIVEN, Value
from opweave.ir.program import Ref, flat_view, view_of
from opweave.jit.audit.sketches import Sketch
from opweave.rewrites.selfcheck.dataflow import Dataflow, Memory, Operation, perform
from opweave.runtime.autocast import without_autocast

_TOLERANCES = {torch.float64: 1e-5, torch.complex128: 1e-5, torch.float32: 2e-3, torch.complex64: 2e-3}
_LOOSE = 5e-2  # For fewer bits, and for how far a tensor has moved.
_FAINT = 1e-3  # Of the largest gradient. A smaller one may be mere noise, which Adam magnifies.


class Rehearsal:
    """Make one with private draws. It raises what the operators raise."""

    is_complete = True  # Otherwise the real call does more, in Python.

    def __init__(self, traced: TracedGraph, args: Sequence[Any], dtypes: Iterable[torch.dtype]) -> None:
        self._tensors, self._names = traced.tensors(args), [name or "an input" for name in traced.names]
        inexact = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
        self.tolerance = max((_TOLERANCES.get(dtype, _LOOSE) for dtype in inexact), default=0.0)
        self._before = list(map(Sketch.of, self._tensors))
        self._new_values = dict(enumerate(self._before))  # By position, for the inputs that can be compared.
        self._outputs: Sequence[Any] | None = None

    def take_outputs(self) -> Sequence[Any] | None:
        """None if only the real call can compute them."""
        outputs, self._outputs = self._outputs, None
        return outputs

    def gradients(self) -> list[torch.Tensor]:
        return [tensor.grad for tensor in self._tensors if tensor.is_leaf and tensor.grad is not None]

    def difference(self) -> str | None:
        """After the user's own code has run: what it has left otherwise than the graph would have."""
        for position, expected in self._new_values.items():
            tensor = self._tensors[position]
            found = Sketch.of(tensor)
            rounding = 8 * torch.finfo(tensor.dtype).eps * found.norm if tensor.is_floating_point() else 0.0
            if not expected.distance_to(found) <= _LOOSE * found.distance_to(self._before[position]) + rounding:
                return f"the new value of {self._names[position]}"
        return None


class ForwardRehearsal(Rehearsal):
    """Of a graph whose backward pass is its caller's."""

    def __init__(self, traced: TracedGraph, args: Sequence[Any]) -> None:
        super().__init__(traced, args, traced.dtypes)
        scratch = scratch_for(self._tensors, traced.mutated)
        outputs = traced.run(traced.with_tensors(args, scratch))
        if has_changed_what_it_saved(outputs):  # Eager's backward pass delivers some gradients before it raises.
            traced.problem = "it changes a tensor in place that its backward pass needs"
        self._outputs = [output.detach() if isinstance(output, torch.Tensor) else output for output in outputs]
        for position, (own, given) in enumerate(zip(scratch, self._tensors, strict=True)):
            if own.data_ptr() != given.data_ptr():
                self._new_values[position] = Sketch.of(own)


class ProgramRehearsal(Rehearsal):
    def __init__(self, capture: Capture, traced: TracedGraph, args: Sequence[Any], cut: BackwardCut | None) -> None:
        """With a `cut`, the program ends with the backward pass. What the rest of the graph changes is not compared."""
        program, own = capture.program, capture.effects
        super().__init__(traced, args, (ref.dtype for ref in program.bases().values()))
        self._capture, self._flow = capture, Dataflow(program)
        self._positions = dict(pair for stepped in own.stepped for pair in stepped.positions)
        self._view = OptimizerView([effects.optimizers[stepped.optimizer] for stepped in own.stepped])
        self._states: dict[int, dict[str, Any]] = {}  # By position, between two updates of one parameter.
        self._new_states: dict[int, dict[str, Sketch]] = {}
        updates = [item for item in program.instructions if _is_update(item.op)]
        self._updates_left = Counter(self._positions[item.args[0].buffer] for item in updates)
        self._step_gradients: dict[int, float] = {}  # By position: the norm of what its update was given.
        values, gradients = self._results_to_sketch()
        inputs: list[Any] = [*self._tensors, *(self._tensors[position].grad for position in own.carried)]
        if capture.seeded:
            inputs.append(torch.ones(program.inputs[-1].sizes, dtype=program.inputs[-1].dtype, device=traced.device))
        with torch.enable_grad(), without_autocast():  # The LSTM kernel asks for gradient mode.
            self._outputs, sketches = self._run(inputs, [*values.values(), *filter(None, gradients.values())])
        self._new_values |= {position: sketches[ref] for position, ref in values.items()}
        self._new_gradients = {position: ref and sketches[ref] for position, ref in gradients.items()}
        faint = _FAINT * max(self._step_gradients.values(), default=0.0)
        self._leave_out(position for position, norm in self._step_gradients.items() if 0 < norm < faint)
        if cut:
            self._allow_for_the_rest(cut, traced, args)

    def _leave_out(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._new_values.pop(position, None)
            self._new_states.pop(position, None)

    def _allow_for_the_rest(self, cut: BackwardCut, traced: TracedGraph, args: Sequence[Any]) -> None:
        assert self._outputs is not None
        self._outputs = cut.outputs_without_rest([*args, *self._outputs])
        has_hooks = traced.has_hooked_leaves(args)
        self.is_complete = not (has_hooks or cut.calls_in_rest)
        if has_hooks or cut.calls_in_rest - {effects.step}:
            self._new_gradients = {}
        used = set(traced.leaves if has_hooks else ()) | cut.used_by_rest
        self._leave_out(
            position for position, among_inputs in enumerate(traced.tensor_positions) if among_inputs in used
        )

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

    def _run(self, inputs: Sequence[torch.Tensor], wanted: Sequence[Ref]) -> tuple[list[Any], dict[Ref, Sketch]]:
        flow, returned = self._flow, [ref for ref in self._capture.outputs if type(ref) is Ref]
        to_sketch: dict[Value, list[Ref]] = {}
        for ref in wanted:
            to_sketch.setdefault(flow.latest[ref.buffer], []).append(ref)
        uses_left = Counter(value for operation in flow.operations for value in operation.reads.values())
        uses_left.update(flow.latest[ref.buffer] for ref in returned)
        memory: Memory = {}
        sketches: dict[Ref, Sketch] = {}

        def keep(made: Memory) -> None:
            for value, flat in made.items():
                sketches.update({ref: Sketch.of(view_of(flat, ref)) for ref in to_sketch.get(value, ())})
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
        outputs = self._capture.unpack_outputs(view_of(memory[flow.latest[ref.buffer]], ref) for ref in returned)
        return outputs, sketches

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
        else:
            self._new_states[position] = _sketches_of(state)
        return {operation.makes[parameter.buffer]: flat}

    def difference(self) -> str | None:
        largest = max((sketch.norm for sketch in self._new_gradients.values() if sketch), default=0.0)
        for position, expected in self._new_gradients.items():
            if not self._is_gradient_near(self._eager_gradient(position), expected, largest):
                return f"the gradient of {self._names[position]}"
        return super().difference() or next(filter(None, map(self._difference_in_state, self._new_states)), None)

    def _eager_gradient(self, position: int) -> Sketch | None:
        gradient = self._tensors[position].grad
        return None if gradient is None else Sketch.of(gradient)

    def _is_gradient_near(self, found: Sketch | None, expected: Sketch | None, largest: float) -> bool:
        if found is None or expected is None:
            return found is None and expected is None
        return expected.distance_to(found) <= self.tolerance * (found.norm + _LOOSE * largest)

    def _difference_in_state(self, position: int) -> str | None:
        parameter = self._tensors[position]
        found = _sketches_of(self._view.home_of(parameter)[0].state.get(parameter, {}))
        for key, expected in self._new_states[position].items():
            if key not in found or not expected.distance_to(found[key]) <= _LOOSE * found[key].norm:
                return f"the optimizer's {key} for {self._names[position]}"
        return None


def _sketches_of(state: dict[str, Any]) -> dict[str, Sketch]:
    return {key: Sketch.of(value) for key, value in state.items() if isinstance(value, torch.Tensor)}


def _is_update(op: Any) -> bool:
    return op is torch.ops.opweave.update.default

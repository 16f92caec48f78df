"""Runs a function's graph for real, with its backward passes and updates, and keeps the program that did it.

The graph runs on aliases of its inputs, and each `.grad` is kept here, so that the program's effects are known exactly:
which gradients and optimizer state it reads, and which gradients it leaves.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.effects import Tensors
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import OPTIMIZER, UncapturableError
from opweave.capture.places import CLIPPING, naming_errors
from opweave.capture.record.lineage import history_of, is_spent, runs_untraced_python
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import STILL_DIFFERENTIABLE, Capture, Effects, own_gradient
from opweave.capture.record.separate_gradients import separate_gradients
from opweave.capture.record.updates import RecordedUpdates
from opweave.capture.record.versions import bump_after_update
from opweave.capture.record.wiring import Wiring
from opweave.ir.program import Program, Ref
from opweave.ir.prune import prune

_NO_KERNEL = f"{OPTIMIZER}the update kernel takes only dense float32 and float64 parameters, each listed once"


class FunctionRecording:
    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], recorder: Recorder | None = None, detaches: bool = False
    ) -> None:
        """Runs the graph. The real tensors get their gradients from `finish`.

        With a `recorder` given, the run is dry: it leaves the inputs, their gradients and the optimizers alone.
        If it `detaches`, the outputs keep no history, so they may be still differentiable.
        """
        self._is_real_call = is_real_call = recorder is None
        self._recorder = recorder = recorder or Recorder(traced.device)
        self._real, self._detaches = traced.tensors(args), detaches
        given = self._real if is_real_call else recorder.scratch_for(self._real, traced.mutated)
        self._leaves = [recorder.add_input(tensor) for tensor in given]
        recorder.name_parameters(traced.names, self._real)
        self._positions = {id(leaf): position for position, leaf in enumerate(self._leaves)}
        self._originals = dict(zip(self._positions, self._real, strict=True))  # By the id of an alias.
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}  # Of the leaves that the graph has touched.
        self._carried: dict[int, torch.Tensor] = {}  # By position: the gradients from before the call that it read.
        self._computed: dict[int, list[Ref]] = defaultdict(list)  # By input buffer: what each backward pass gave it.
        self._optimizers: dict[int, RecordedUpdates] = {}
        self._with_new_data: dict[int, None] = {}  # By position.
        substitutes: dict[Any, Any] = {
            effects.backward: self._backward,
            effects.zero_gradients: self._zero_gradients,
            effects.gradient_of: self._gradient_of,
            effects.assign_gradient: self._assign_gradient,
            effects.assign_data: self._assign_data,
            effects.clip_norm: self._clip_norm,
            effects.clip_values: self._clip_values,
            effects.step: self._step,
        }
        try:
            with naming_errors(lambda: recorder.place):
                self.outputs = traced.run_recorded(recorder, traced.with_tensors(args, self._leaves), substitutes)
        except Exception:
            if is_real_call:
                self._change_inputs()  # As far as eager would have come.
            raise
        self._left = self._changed_gradients()
        self._output_refs = tuple(map(recorder.output_ref, self.outputs))
        self._gradient_refs = {
            position: () if gradient is None else (recorder.output_ref(gradient),)
            for position, gradient in self._left.items()
        }
        self._made_leaves = {
            position: self._gradients.get(output)
            for position, output in enumerate(self.outputs)
            if isinstance(output, torch.Tensor)
            and output.requires_grad
            and output.is_leaf
            and id(output) not in self._positions
        }
        self._made_gradient_refs = [
            recorder.output_ref(item) for item in self._made_leaves.values() if item is not None
        ]
        self._data_refs = [recorder.output_ref(self._leaves[position]) for position in self._with_new_data]
        self._refuse_live_results()

    @property
    def problem(self) -> str | None:
        return self._recorder.problem

    def finish(self) -> None:
        self._change_inputs()
        for position, gradient in self._made_leaves.items():
            self.outputs[position].grad = gradient

    def _change_inputs(self) -> None:
        self._pass_on_new_data()
        for position, gradient in self._changed_gradients().items():
            self._real[position].grad = self._originals.get(id(gradient), gradient)
        for position, flag in self._flags():
            self._real[position].requires_grad_(flag)

    def _changed_gradients(self) -> dict[int, torch.Tensor | None]:
        return {
            position: self._gradients[leaf]
            for position, leaf in enumerate(self._leaves)
            if leaf in self._gradients and self._gradients[leaf] is not self._carried.get(position, leaf)
        }

    def results(self) -> list[Any]:
        """The graph's outputs. An input among them is the real one."""
        return [self._originals.get(id(item), item) for item in self.outputs]

    def capture(self) -> Capture:
        """Ask before `finish`."""
        program = self._recorder.program.copy()
        updates = self._optimizers.values()
        program.inputs += [each.settings for each in updates if each.settings]
        program.inputs += [ref for each in updates for ref in each.state]
        program.unversioned |= {buffer for each in updates for buffer in each.unversioned}
        program.outputs = [ref for ref in self._output_refs if type(ref) is Ref]
        program.outputs += [ref for parts in self._gradient_refs.values() for ref in parts] + self._made_gradient_refs
        program.outputs += self._data_refs
        program.gradient_buffers = {buffer: refs[-1].buffer for buffer, refs in self._computed.items()}
        program = separate_gradients(prune(program), {buffer: tuple(refs) for buffer, refs in self._computed.items()})
        _mark_late_writes_as_updates(program)
        own = Effects(
            carried=tuple(self._carried),
            stepped=tuple(each.described(key) for key, each in self._optimizers.items()),
            flags=self._flags(),
            with_history=tuple(position for position, gradient in self._left.items() if _has_history(gradient)),
            made_leaves=tuple((position, gradient is not None) for position, gradient in self._made_leaves.items()),
            with_new_data=tuple(self._with_new_data),
            repeats=self._repeats(),
        )
        gradients = tuple(self._gradient_refs.items())
        with_history = tuple(_has_history(output) and not self._detaches for output in self.outputs)
        return Capture(program, self._output_refs, with_history, (), gradients, Wiring(), own)

    def _repeats(self) -> tuple[tuple[int, int], ...]:
        made = [*self._left.values(), *self._made_leaves.values()]
        tensors = [*self._leaves, *self._carried.values(), *self.outputs, *made]
        first: dict[int, int] = {}
        firsts = {i: first.setdefault(id(item), i) for i, item in enumerate(tensors) if isinstance(item, torch.Tensor)}
        return tuple((number, earlier) for number, earlier in firsts.items() if earlier < number)

    def _flags(self) -> tuple[tuple[int, bool], ...]:
        pairs = enumerate(zip(self._leaves, self._real, strict=True))
        return tuple((i, leaf.requires_grad) for i, (leaf, real) in pairs if leaf.requires_grad != real.requires_grad)

    def _refuse_live_results(self) -> None:
        results: list[Any] = [*(() if self._detaches else self.outputs), *self._left.values()]
        live = [result for result in results if _has_history(result) and not is_spent(result)]
        for result in live + list(filter(_has_history, self._made_leaves.values())):
            self._recorder.place = self._recorder.place_of(result.grad_fn)
            self._recorder.refuse(STILL_DIFFERENTIABLE)

    def _gradient_of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        if leaf not in self._gradients:
            position = self._positions.get(id(leaf))
            gradient = None if position is None else self._real[position].grad
            if position is not None and gradient is not None:
                if gradient.is_sparse or gradient.requires_grad:
                    self._recorder.refuse("it uses an earlier .grad that is sparse or has a history")
                    gradient = self._own(gradient)
                else:
                    original = gradient
                    gradient = self._recorder.add_input(self._own(original))
                    self._originals[id(gradient)] = original
                self._carried[position] = gradient
            self._gradients[leaf] = gradient
        return self._gradients[leaf]

    def _own(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient if self._is_real_call else self._recorder.scratch_for([gradient], [0])[0]

    def _assign_gradient(self, leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
        leaf.detach().grad = gradient  # It raises if they do not fit.
        self._gradients[leaf] = gradient

    def _assign_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        with self._recorder.paused():
            tensor.data = data
        if id(tensor) in self._positions:
            self._with_new_data[self._positions[id(tensor)]] = None
        elif id(tensor) in self._originals:
            self._recorder.refuse("it assigns to the .data of a gradient from an earlier call")
            if self._is_real_call:
                with self._recorder.paused():
                    self._originals[id(tensor)].data = data

    def _pass_on_new_data(self) -> None:
        with self._recorder.paused():
            for position in self._with_new_data:
                self._real[position].data = self._leaves[position].data

    def _zero_gradients(self, leaves: Tensors, set_to_none: bool) -> None:
        for leaf in leaves:
            if set_to_none:
                self._gradients[leaf] = None
                position = self._positions.get(id(leaf))
                if self._is_real_call and position is not None and position not in self._carried:
                    self._real[position].grad = None  # Its memory is needed for the new one.
            elif (gradient := self._gradient_of(leaf)) is not None:
                effects.clear_in_place(gradient)

    def _backward(
        self, tensors: Tensors, seeds: Any, retain_graph: bool | None, create_graph: bool, inputs: Tensors | None
    ) -> None:
        recorder, history = self._recorder, history_of(tensors)
        for node in filter(runs_untraced_python, history.nodes):
            recorder.refuse(f"Dynamo has not looked inside {node.name()}, so it must run on every call")
        leaves = history.leaves if inputs is None else list(dict.fromkeys(inputs))
        first_new = recorder.program.buffer_count
        with recorder.in_phase("input_grad"):
            found = torch.autograd.grad(tensors, leaves, seeds, retain_graph, create_graph, allow_unused=True)
            taken = set(range(first_new))
            with torch.set_grad_enabled(create_graph):
                for leaf, gradient in zip(leaves, found, strict=True):
                    if gradient is not None:
                        self._accumulate(leaf, gradient, taken)

    def _accumulate(self, leaf: torch.Tensor, gradient: torch.Tensor, taken: set[int]) -> None:
        recorder, earlier = self._recorder, self._gradient_of(leaf)
        if earlier is None:
            self._gradients[leaf] = gradient = own_gradient(recorder, gradient, leaf, taken)
        elif torch.is_grad_enabled() or earlier.is_sparse:
            self._gradients[leaf] = earlier + gradient
        else:
            earlier.add_(gradient)
        if id(leaf) in self._positions and (ref := recorder.ref(gradient)):
            self._computed[recorder.program.inputs[self._positions[id(leaf)]].buffer].append(ref)

    def _with_gradients(self, leaves: Tensors) -> Tensors:
        for leaf in leaves:
            leaf.grad = self._gradient_of(leaf)
        self._recorder.place = self._recorder.place._replace(layer="", source=CLIPPING)
        return leaves

    def _clip_norm(self, leaves: Tensors, max_norm: float, norm_type: float) -> torch.Tensor:
        with self._recorder.in_phase("weight_grad"):
            return torch.nn.utils.clip_grad_norm_(self._with_gradients(leaves), max_norm, norm_type, foreach=False)

    def _clip_values(self, leaves: Tensors, limit: float) -> None:
        with self._recorder.in_phase("weight_grad"):
            torch.nn.utils.clip_grad_value_(self._with_gradients(leaves), limit, foreach=False)

    def _step(self, key: int, parameters: Tensors, settings: Sequence[effects.Setting]) -> None:
        recorder = self._recorder
        if settings:
            recorder.refuse(f"{OPTIMIZER}the function changes its settings between two of its steps")
        if key not in self._optimizers:
            with recorder.paused():
                self._optimizers[key] = RecordedUpdates(effects.optimizers[key])
        gradients = {self._positions[id(leaf)]: self._gradient_of(leaf) for leaf in parameters}
        for position, gradient in gradients.items():
            if gradient is not None:
                self._record_update(self._optimizers[key], position, gradient)
        if self._is_real_call:
            self._pass_on_new_data()
            with recorder.paused():
                for position, gradient in gradients.items():
                    self._real[position].grad = self._originals.get(id(gradient), gradient)
                effects.step(key, parameters, settings)

    def _record_update(self, updates: RecordedUpdates, position: int, gradient: torch.Tensor) -> None:
        recorder, leaf = self._recorder, self._leaves[position]
        kind, own, ref = updates.view.kind_of(self._real[position]), recorder.ref(leaf), recorder.ref(gradient)
        if kind and own and ref and own.is_dense and ref.dtype == own.dtype and ref.has_strides(own.strides):
            updates.append(recorder.program, position, own, ref, kind, recorder.place)
            bump_after_update(leaf, [None], kind.is_fused)
        else:
            recorder.refuse(_NO_KERNEL)


def dry_capture(traced: TracedGraph, args: Sequence[Any], recorder: Recorder, detaches: bool) -> Capture:
    """It changes nothing. Raises `UncapturableError`."""
    recording = FunctionRecording(traced, args, recorder, detaches)
    try:
        if recording.problem:
            raise UncapturableError(recording.problem)
        return recording.capture()
    finally:
        vars(recording).clear()  # It is in a cycle, which would keep its gradients until the next collection.


def _has_history(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and result.grad_fn is not None


def _mark_late_writes_as_updates(program: Program) -> None:
    """As of a target network: they too must wait until all before them has succeeded."""
    parameters = program.parameter_names.keys()
    has_begun = False
    for instruction in program.instructions:
        has_begun |= instruction.phase != "forward"
        if has_begun and not parameters.isdisjoint(instruction.writes):
            instruction.phase = "update"

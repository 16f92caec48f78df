"""Runs a function's graph for real, with its backward passes and updates, and keeps the program that did it.

The graph runs on aliases of its inputs, and each `.grad` is kept here, so that the program's effects are known exactly:
which gradients and optimizer state it reads, and which gradients it leaves.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.effects import Tensors
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.optimizers import OptimizerView, Update, UpdateKind, mark_stepped
from opweave.capture.places import CLIPPING, naming_errors
from opweave.capture.record.lineage import history_of, is_spent, runs_untraced_python
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Capture, Effects, Stepped, own_gradient
from opweave.capture.record.separate_gradients import separate_gradients
from opweave.capture.record.versions import bump_after_update
from opweave.ir.program import Program, Ref
from opweave.ir.prune import prune

UpdateOf = Callable[[OptimizerView, torch.Tensor, torch.Tensor], Update | None]
NO_STATE_YET = "its optimizer has no state that the update kernel can use"
_STILL_DIFFERENTIABLE = "it returns or keeps a tensor that can still be differentiated, beside a backward pass"


class _OptimizerInputs:
    def __init__(self, optimizer: Optimizer, recorder: Recorder) -> None:
        with recorder.paused():
            self.view = OptimizerView([optimizer])
        self.settings: torch.Tensor | None = None
        self.kinds: dict[int, UpdateKind] = {}  # By the parameter's position, as is the next.
        self.state: dict[int, list[torch.Tensor | None]] = {}


class FunctionRecording:
    def __init__(
        self, traced: TracedGraph, args: Sequence[Any], update_of: UpdateOf, recorder: Recorder | None = None
    ) -> None:
        """Runs the graph. The real tensors get their gradients from `finish`."""
        is_real_call = recorder is None
        self._recorder = recorder = recorder or Recorder(traced.device)
        self._update_of, self._real = update_of, traced.tensors(args)
        self._leaves = [recorder.add_input(tensor) for tensor in self._real]
        recorder.name_parameters(traced.names, self._real)
        self._positions = {id(leaf): position for position, leaf in enumerate(self._leaves)}
        self._originals = dict(zip(self._positions, self._real, strict=True))  # By the id of an alias.
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}  # Of the leaves that the graph has touched.
        self._carried: dict[int, torch.Tensor] = {}  # By position: the gradients from before the call that it read.
        self._computed: dict[int, list[Ref]] = defaultdict(list)  # By input buffer: what each backward pass gave it.
        self._optimizers: dict[int, _OptimizerInputs] = {}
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
        recorder, program = self._recorder, self._recorder.program.copy()
        given = list(self._carried.values())
        for inputs in self._optimizers.values():
            given += filter(torch.is_tensor, (inputs.settings, *(t for state in inputs.state.values() for t in state)))
        by_buffer = {ref.buffer: ref for ref in program.inputs}
        program.inputs[len(self._leaves) :] = [by_buffer[recorder.output_ref(tensor).buffer] for tensor in given]
        program.outputs = [ref for ref in self._output_refs if type(ref) is Ref]
        program.outputs += [ref for parts in self._gradient_refs.values() for ref in parts] + self._made_gradient_refs
        program.outputs += self._data_refs
        program.gradient_buffers = {buffer: refs[-1].buffer for buffer, refs in self._computed.items()}
        program = separate_gradients(prune(program), {buffer: tuple(refs) for buffer, refs in self._computed.items()})
        _mark_late_writes_as_updates(program)
        own = Effects(
            carried=tuple(self._carried),
            stepped=tuple(Stepped(key, tuple(inputs.kinds.items())) for key, inputs in self._optimizers.items()),
            flags=self._flags(),
            with_history=tuple(position for position, gradient in self._left.items() if _has_history(gradient)),
            made_leaves=tuple((position, gradient is not None) for position, gradient in self._made_leaves.items()),
            with_new_data=tuple(self._with_new_data),
            repeats=self._repeats(),
        )
        gradients = tuple(self._gradient_refs.items())
        return Capture(program, self._output_refs, tuple(map(_has_history, self.outputs)), (), gradients, (), own)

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
        results: list[Any] = [*self.outputs, *self._left.values()]
        live = [result for result in results if _has_history(result) and not is_spent(result)]
        for result in live + list(filter(_has_history, self._made_leaves.values())):
            self._recorder.place = self._recorder.place_of(result.grad_fn)
            self._recorder.refuse(_STILL_DIFFERENTIABLE)

    def _gradient_of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        if leaf not in self._gradients:
            position = self._positions.get(id(leaf))
            gradient = None if position is None else self._real[position].grad
            if position is not None and gradient is not None:
                if gradient.is_sparse or gradient.requires_grad:
                    self._recorder.refuse("it uses an earlier .grad that is sparse or has a history")
                else:
                    original, gradient = gradient, self._recorder.add_input(gradient)
                    self._originals[id(gradient)] = original
                self._carried[position] = gradient
            self._gradients[leaf] = gradient
        return self._gradients[leaf]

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
                if (position := self._positions.get(id(leaf))) is not None and position not in self._carried:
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
        recorder, optimizer = self._recorder, effects.optimizers[key]
        if settings:
            recorder.refuse("it changes an optimizer's settings between two of its steps")
        if key not in self._optimizers:
            self._optimizers[key] = _OptimizerInputs(optimizer, recorder)
        inputs = self._optimizers[key]
        gradients = {self._positions[id(leaf)]: self._gradient_of(leaf) for leaf in parameters}
        stepping = {position: gradient for position, gradient in gradients.items() if gradient is not None}
        with recorder.paused():
            updates = {i: self._update_of(inputs.view, self._real[i], gradient) for i, gradient in stepping.items()}
        if settings or (updates and not inputs.view.are_all_native) or None in updates.values():
            recorder.refuse(NO_STATE_YET)
            for position, gradient in gradients.items():
                self._real[position].grad = self._originals.get(id(gradient), gradient)
            self._pass_on_new_data()
            effects.step(key, parameters, settings)
            return
        with recorder.in_phase("update"), torch.no_grad():
            for position, update in updates.items():
                assert update is not None
                self._update(inputs, position, stepping[position], update)
        mark_stepped(optimizer)

    def _update(self, inputs: _OptimizerInputs, position: int, gradient: torch.Tensor, update: Update) -> None:
        recorder, parameter = self._recorder, self._leaves[position]
        if inputs.settings is None:
            inputs.settings = recorder.add_input(inputs.view.settings)
        if position not in inputs.state:
            inputs.kinds[position] = update.kind
            inputs.state[position] = [None if item is None else recorder.add_input(item) for item in update.state]
        name = recorder.program.parameter_names.get(recorder.program.inputs[position].buffer, "")
        recorder.place = recorder.place._replace(layer=name.rpartition(".")[0])
        settings = inputs.settings[update.kind.group]
        torch.ops.opweave.update.default(parameter, gradient, *inputs.state[position], settings, update.kind.rule)
        bump_after_update(parameter, inputs.state[position], update.kind.is_fused)


def rerecord_function(traced: TracedGraph, args: Sequence[Any], recorder: Recorder, _: Capture) -> Capture:
    def update_of(view: OptimizerView, parameter: torch.Tensor, _: torch.Tensor) -> Update:
        if not view.are_all_native or (update := view.update_of(parameter)) is None:
            raise LookupError(NO_STATE_YET)  # The optimizer itself must not step.
        return update

    recording = FunctionRecording(traced, args, update_of, recorder)
    return recording.capture()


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

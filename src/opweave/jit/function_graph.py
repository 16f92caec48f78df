"""One graph of a compiled function: its forward passes, backward passes and updates run as one program."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.errors import OPTIMIZER, UncapturableError
from opweave.capture.hooks import has_users_hooks
from opweave.capture.optimizers import mark_stepped, why_not_native
from opweave.capture.record.function_recording import FunctionRecording, dry_capture
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Capture
from opweave.jit.bound_call import BoundCall
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.jit.gradient_graph import GradientGraph
from opweave.jit.program_cache import CacheEntry
from opweave.jit.program_graph import ProgramGraph
from opweave.jit.spent import as_spent
from opweave.jit.state_inputs import Misfit, StateInputs
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import NO_GPU_MEMORY

_MOST_CALLS_WITHOUT_STATE = 3
_HOOKS_AND_OBJECTS = "a weight has a hook, which may use Python objects that the step changes or reads afterwards"
_NO_STATE = f"{OPTIMIZER}it has no state that the update kernel can use"


class FunctionGraph(ProgramGraph):
    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None, is_whole: bool) -> None:
        detaches = is_whole and context.settings.for_train_step
        super().__init__(traced, context, graph_break, is_whole, partial(_rerecord, detaches))
        self.bound: BoundCall | None = None  # While it is set, calls try it first.
        self._bindable: tuple[CacheEntry, CpuRunner, Signature] | None = None  # Of the latest call.
        self._calls_without_state = 0

    @cached_property
    def gradient_graph(self) -> GradientGraph | None:
        graph = GradientGraph.of(self.traced, self.context, None, self.is_whole)
        if graph:
            graph.graph_break, graph.fallbacks = self.graph_break, self.fallbacks
        return graph

    @property
    def forms(self) -> list[CapturedGraph]:
        made = vars(self).get("gradient_graph")
        return [self, made] if made else [self]

    def form_for(self, args: Sequence[Any]) -> ProgramGraph:
        """A TrainStep that makes the update itself accumulates gradients, or hands them to other ranks."""
        traced = self.traced
        is_hooked = traced.has_hooked_leaves(args)
        is_at_risk = is_hooked and traced.shares_python_with_hooks and self.is_whole
        if is_at_risk and has_users_hooks([args[position] for position in traced.leaves]):
            raise UncapturableError(_HOOKS_AND_OBJECTS)
        needs_python = is_hooked or (self.detaches and not traced.update_count)
        return self.gradient_graph or self if needs_python else self

    def __call__(self, *args: Any) -> Outputs:
        if self.bound and (outputs := self.bound.run(args)) is not None:
            return outputs
        self.unbind()
        self._bindable = None
        return super().__call__(*args)

    def unbind(self) -> None:
        if bound := self.bound:
            self.bound = None
            bound.report_runs()

    def bind(self) -> BoundCall | None:
        """Lets calls like the latest one skip the search for their program."""
        self.bound = self._bindable and BoundCall.of(self.traced, *self._bindable, self.context.shield)
        return self.bound

    def close(self) -> None:
        self.bound = self._bindable = None
        for form in self.forms[1:]:
            form.close()
        super().close()

    def run(self, args: Sequence[Any]) -> Outputs:
        if self.form_for(args) is not self:
            return self._run_gradient_graph(args)
        self.context.catch_up()
        return super().run(args)

    def _run_gradient_graph(self, args: Sequence[Any]) -> Outputs:
        assert self.gradient_graph is not None
        self.called_at = self.called_before  # The call counts as the other graph's.
        return self.gradient_graph.run_in_place_of(args)

    def _run_without_program(self, args: Sequence[Any], problem: str) -> Outputs:
        if self._may_try_gradient_graph(problem):
            return self._run_gradient_graph(args)
        return super()._run_without_program(args, problem)

    def _fall_back(self, problem: str) -> None:
        if not self._may_try_gradient_graph(problem):
            super()._fall_back(problem)

    def _may_try_gradient_graph(self, problem: str) -> bool:
        return not (self._has_given_up or problem.startswith(NO_GPU_MEMORY)) and self.gradient_graph is not None

    def _dry_capture(self, args: Sequence[Any], recorder: Recorder) -> Capture:
        return dry_capture(self.traced, args, recorder, self.detaches)

    def _eager_passes(self, capture: Capture, args: Sequence[Any]) -> tuple[Outputs, dict[int, torch.Tensor]]:
        tensors = self.traced.tensors(args)
        earlier = {position: tensors[position].grad for position in capture.gradient_positions}
        try:
            outputs = self.traced.run_stepwise(args, lambda *_: None, {effects.step: lambda *_: None})
            found = {position: tensors[position].grad for position in earlier}
            return outputs, {position: gradient for position, gradient in found.items() if gradient is not None}
        finally:
            for position, gradient in earlier.items():
                tensors[position].grad = gradient

    def _record(self, signature: Signature, args: Sequence[Any]) -> Outputs:
        recording = FunctionRecording(self.traced, args, detaches=self.detaches)
        capture = None if recording.problem else recording.capture()
        recording.finish()
        if capture:
            self.cache.keep(signature, capture)
        else:
            self.retire(signature, str(recording.problem))
        return recording.results()

    def _run_program(self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]) -> Outputs:
        tensors = self.traced.tensors(args)
        inputs = self._inputs_for(entry, capture, tensors)
        if isinstance(inputs, Misfit):
            return self._run_despite(inputs, signature, args)
        self._calls_without_state = 0
        for position in capture.replaced_gradients:  # Their memory is needed for the new ones.
            tensors[position].grad = None
        if (runner := self._runner_for(entry, capture, inputs, args)) is None:
            return self._run_eagerly(args)
        trial, began = runner.trial, time.perf_counter()
        with self.context.shield as shield:
            shield.hold()
            results = runner.run(trial, inputs, shield.would_raise)
            runner.finished(trial, time.perf_counter() - began)
            outputs = _with_effects(capture, inputs, len(tensors), iter(results))
        if isinstance(runner, CpuRunner):
            self._bindable = entry, runner, signature
        return outputs

    def _inputs_for(self, entry: CacheEntry, capture: Capture, tensors: list[torch.Tensor]) -> list[Any] | Misfit:
        inputs = [*tensors, *[tensors[position].grad for position in capture.effects.carried]]
        if entry.state_inputs is None:
            entry.state_inputs = [StateInputs(stepped, self.context.gpu is None) for stepped in capture.effects.stepped]
        states: list[torch.Tensor] = []
        for state_inputs in entry.state_inputs:
            if isinstance(current := state_inputs.current(tensors), Misfit):
                return current
            if state_inputs.has_updates:
                inputs.append(current[0])
                states += current[1]
        return inputs + states

    def _run_despite(self, misfit: Misfit, signature: Signature, args: Sequence[Any]) -> Outputs:
        self.is_steady = False
        if misfit is Misfit.NOT_NATIVE:
            reason = next(filter(None, map(why_not_native, self.traced.optimizers)), "a setting is not a number")
            self.fallbacks.setdefault(f"{OPTIMIZER}{reason}", 0.0)
            self.is_steady, self.runner, self._has_given_up = True, None, not self.detaches
            return self._run_eagerly(args)  # Its hooks must see what the function has done to Python's objects.
        if misfit is Misfit.OTHER_UPDATES:
            self.cache.forget(signature)
            return self.run(args)
        self._calls_without_state += 1
        if misfit is Misfit.UNUSABLE_STATE or self._calls_without_state > _MOST_CALLS_WITHOUT_STATE:
            return self._run_without_program(args, _NO_STATE)
        if self.context.settings.memory_limit_bytes and self.gradient_graph:
            return self._run_gradient_graph(args)
        return self._run_eagerly(args)


def _rerecord(detaches: bool, traced: TracedGraph, args: Sequence[Any], recorder: Recorder, _: Capture) -> Capture:
    return dry_capture(traced, args, recorder, detaches)


def _with_effects(capture: Capture, inputs: list[Any], own_count: int, results: Iterator[torch.Tensor]) -> list[Any]:
    """Does what is left of the function's effects, and returns its outputs. The graph's own inputs come first."""
    own = capture.effects
    outputs, gradients = capture.unpack_outputs(results), capture.unpack_gradients(results)
    gradients += [next(results) if has_gradient else None for _, has_gradient in own.made_leaves]
    for position in capture.outputs_with_history:
        outputs[position] = as_spent(outputs[position])
    for position in own.with_history:
        number = capture.gradient_positions.index(position)
        gradients[number] = as_spent(gradients[number])
    if own.repeats:
        outputs, gradients = _with_repeats(own.repeats, inputs[: own_count + len(own.carried)], outputs, gradients)
    for position in own.with_new_data:
        inputs[position].data = next(results)
    for position, flag in own.flags:
        inputs[position].requires_grad_(flag)
    leaves = [inputs[position] for position in capture.gradient_positions]
    leaves += [outputs[position].requires_grad_() for position, _ in own.made_leaves]
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = gradient
    for stepped in own.stepped:
        mark_stepped(effects.optimizers[stepped.optimizer])
    return outputs


def _with_repeats(
    repeats: Sequence[tuple[int, int]], given: list[Any], outputs: list[Any], gradients: list[Any]
) -> tuple[list[Any], list[Any]]:
    """What was one tensor in the function is one object, so that `returned is weight.grad`."""
    tensors = [*given, *outputs, *gradients]
    for number, earlier in repeats:
        tensors[number] = tensors[earlier]
    made = tensors[len(given) :]
    return made[: len(outputs)], made[len(outputs) :]

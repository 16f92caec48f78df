"""One graph of a compiled function: its forward passes, backward passes and updates run as one program."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.optimizers import mark_stepped
from opweave.capture.record.function_recording import NO_STATE_YET, FunctionRecording, rerecord_function
from opweave.capture.record.recording import Capture
from opweave.jit.captured_graph import CapturedGraph
from opweave.jit.program_cache import OVERLAPPING_INPUTS, CacheEntry
from opweave.jit.spent import as_spent
from opweave.jit.state_inputs import StateInputs
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.runtime.interrupts import InterruptShield
from opweave.runtime.updates import kernel_update_of
from opweave.search.trial import EAGER

_MOST_TRIES_FOR_STATE = 3


class FunctionGraph(CapturedGraph):
    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None) -> None:
        super().__init__(traced, context, graph_break, rerecord_function)
        self._tries_for_state = 0

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        signature = self.traced.signature(args)
        entry = self.cache.find(signature, args)
        if entry is None:
            if self.cache.table.calls == 1 and not all(optimizer.state for optimizer in self.traced.optimizers):
                return self._run_eagerly(args)  # They are about to make their state.
            return self._record(signature, args) if self.cache.should_record(signature) else self._run_rare_shape(args)
        if entry.capture is None:
            return self._run_eagerly(args, entry.problem)
        try:
            return self._run_program(signature, entry, entry.capture, args)
        except InputsRefusedError:
            problem = OVERLAPPING_INPUTS
        except UnschedulableError as error:
            self.retire(signature, problem := str(error))
        return self._run_eagerly(args, problem)

    def _record(self, signature: Signature, args: Sequence[Any]) -> Sequence[Any]:
        self.is_steady = False
        recording = FunctionRecording(self.traced, args, kernel_update_of)
        capture = None if recording.problem else recording.capture()
        recording.finish()
        if capture:
            self._tries_for_state = 0
            self.cache.keep(signature, capture)
        elif NO_STATE_YET in str(recording.problem) and self._tries_for_state < _MOST_TRIES_FOR_STATE:
            self._tries_for_state += 1
        else:
            self.retire(signature, str(recording.problem))
        return recording.results()

    def _run_program(
        self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]
    ) -> Sequence[Any]:
        own, tensors = capture.effects, self.traced.tensors(args)
        inputs: list[Any] = [*tensors, *[tensors[position].grad for position in own.carried]]
        if entry.state_inputs is None:
            entry.state_inputs = list(map(StateInputs, own.stepped))
        for state_inputs in entry.state_inputs:
            if (state := state_inputs.current(tensors)) is None:
                self.cache.forget(signature)
                return self.traced.run(args)
            inputs += state
        try:
            if (ready := entry.ready_runner(None)) is None:
                _drop_replaced_gradients(capture, tensors)  # Before the self-check.
            runner = ready or entry.checked_runner(None, inputs, partial(self._prepare, capture))
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            return self.traced.run(args)
        self.runner, trial, began = runner, runner.begin_call(), time.perf_counter()
        self.scheduled_ops = 0 if runner.winner is EAGER else runner.size
        self.is_steady = trial is runner.winner and (ready is not None or entry.is_derived)
        if trial is EAGER:
            outputs = self.traced.run(args)
        else:
            _drop_replaced_gradients(capture, tensors)
            with InterruptShield() as shield:
                shield.hold()
                outputs = _applied(capture, inputs, len(tensors), runner.run(trial, inputs, shield.would_raise))
        runner.finished(trial, time.perf_counter() - began)
        return outputs

    def _prepare(self, capture: Capture, operands: Sequence[torch.Tensor] | None) -> CpuRunner:
        return CpuRunner(capture.program, self.context, operands)


def _drop_replaced_gradients(capture: Capture, tensors: Sequence[torch.Tensor]) -> None:
    """Their memory is needed for the new ones."""
    for position in capture.replaced_gradients:
        tensors[position].grad = None


def _applied(capture: Capture, inputs: list[torch.Tensor], own_count: int, results: list[torch.Tensor]) -> list[Any]:
    """Does what is left of the function's effects, and returns its outputs. The graph's own inputs come first."""
    own, remaining = capture.effects, iter(results)
    outputs = capture.unpack_outputs(remaining)
    gradients: list[Any] = [next(remaining) if parts else None for _, parts in capture.gradients]
    gradients += [next(remaining) if has_gradient else None for _, has_gradient in own.made_leaves]
    for position in capture.outputs_with_history:
        outputs[position] = as_spent(outputs[position])
    for position in own.with_history:
        number = capture.gradient_positions.index(position)
        gradients[number] = as_spent(gradients[number])
    if own.repeats:
        outputs, gradients = _with_repeats(own.repeats, inputs[: own_count + len(own.carried)], outputs, gradients)
    for position in own.with_new_data:
        inputs[position].data = next(remaining)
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

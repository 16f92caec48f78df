"""A step that Dynamo captured as one graph: forward, backward and updates run as one program."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.record.hollow import hollow_capture
from opweave.capture.record.hook_order import in_hook_order
from opweave.capture.record.recording import Capture, Recording
from opweave.distributed.local import Interleaver
from opweave.jit.program_cache import NEW_SHAPES, OVERLAPPING_INPUTS, CacheEntry, ProgramCache
from opweave.rewrites.epilogue import NO_EPILOGUE, BoundEpilogue, Lowering
from opweave.rewrites.epilogue_cpu import CpuLowering
from opweave.rewrites.recomputation import ordinary_peak_bytes
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError, LeavesInUseError, UnschedulableError
from opweave.runtime.results import check_loss, scaled
from opweave.runtime.runner import Applied, Mode, Runner, StepOutcome, StepRequest
from opweave.runtime.updates import accumulate_gradients, deliver_gradients
from opweave.search.trial import EAGER

Ran = tuple[Sequence[Any], StepOutcome]  # With the graph's outputs.


class StepOrder(NamedTuple):
    request: StepRequest
    interleaver: Interleaver | None

    def catch_up(self) -> None:
        if self.interleaver:
            self.interleaver.catch_up()


class WholeGraph(ABC):
    lowering_class: type[Lowering]

    def __init__(self, traced: TracedGraph, loss_position: int, context: StepContext) -> None:
        self.traced, self._loss_position, self._context = traced, loss_position, context
        self.cache = ProgramCache(traced, context.settings.may_resize and traced.device.type == "cpu")

    def run(self, args: Sequence[Any], order: StepOrder) -> Ran:
        """Unless the outcome includes the backward pass, the outputs are attached to an autograd graph."""
        signature = self.traced.signature(args)
        entry = self.cache.find(signature, args)
        if entry is None and (self.cache.should_record(signature) or self._context.recomputes):
            if (capture := self._capture_beyond_limit(args)) is None:
                return self._record(signature, args, order)
            self.cache.keep(signature, capture)
            entry = self.cache.table.entries[signature]
        if entry is None:
            if (hopeless := self.cache.why_hopeless()) is None:
                return self._run_traced(args, order, Mode.TRACED)
            entry = CacheEntry(None, hopeless)
        problem = entry.problem
        try:
            if entry.capture is not None:
                return self._run_program(entry, entry.capture, args, order)
        except InputsRefusedError:
            problem = OVERLAPPING_INPUTS
        except UnschedulableError as error:
            problem = self.cache.retire(signature, str(error)).problem
        order.request.shield.release()
        (self._context.warn if problem == NEW_SHAPES else self._context.fall_back)(problem)
        return self._run_traced(args, order, Mode.FELL_BACK)

    def _capture_beyond_limit(self, args: Sequence[Any]) -> Capture | None:
        """Where recording a real call would pass the memory limit. A custom operator must see only real calls."""
        traced, limit_bytes = self.traced, self._context.settings.memory_limit_bytes
        if limit_bytes is None or traced.device.type != "cpu" or traced.has_custom_operators:
            return None
        try:
            capture = hollow_capture(traced, args, self._loss_position, trains=True)
        except Exception:  # The real recording will show the cause.
            return None
        is_loss = capture.seeded and capture.outputs[self._loss_position].numel == 1
        return capture if is_loss and ordinary_peak_bytes(capture.program) > limit_bytes else None

    @abstractmethod
    def _runner_for(
        self, entry: CacheEntry, bound: BoundEpilogue, inputs: list[torch.Tensor], args: Sequence[Any], order: StepOrder
    ) -> Runner | None:
        """One whose next trial is safe to run; None if this call has to run eagerly."""

    def _lowering_of(self, entry: CacheEntry) -> Lowering:
        if entry.lowering is None:
            assert entry.capture is not None
            entry.lowering = self.lowering_class(entry.capture)
        return entry.lowering

    def _seed_for(self, entry: CacheEntry, capture: Capture, loss_scale: float) -> torch.Tensor:
        """The gradient of the loss. It is kept, unless the program changes it or hands it out."""
        if entry.seed is not None and entry.seed[0] == loss_scale:
            return entry.seed[1]
        ref = capture.program.inputs[-1]
        seed = scaled(torch.ones(ref.sizes, dtype=ref.dtype, device=self.traced.device), loss_scale)
        if capture.only_reads_its_seed:
            entry.seed = loss_scale, seed
        return seed

    def _run_program(self, entry: CacheEntry, capture: Capture, args: Sequence[Any], order: StepOrder) -> Ran:
        (loss_scale, max_norm, optimizers, shield), interleaver = order
        tensors = self.traced.tensors(args)
        targets = [tensors[position] for position in capture.gradient_positions]
        are_plain = entry.has_fresh_leaves or are_plain_leaves(targets)
        view = optimizers.view() if optimizers and are_plain and not entry.refuses_epilogue else None
        bound = self._lowering_of(entry).bind(targets, view, max_norm) if view else NO_EPILOGUE
        inputs = [*tensors, self._seed_for(entry, capture, loss_scale), *bound.inputs]
        try:
            if (runner := self._runner_for(entry, bound, inputs, args, order)) is None:
                return self._run_traced(args, order, Mode.PLAIN)
            if (trial := runner.begin_call()) is EAGER:
                order.catch_up()
                return self.traced.run(args), StepOutcome.of_eager_trial(runner)
            shield.hold()
            if interleaver:
                assert isinstance(runner, CpuRunner)
                if runner.winner and are_plain and (outputs := interleaver.run_in_pieces(runner, capture, inputs)):
                    return outputs, StepOutcome(Mode.SCHEDULED, runner.size, runner=runner)
                interleaver.catch_up()
            if entry.has_fresh_leaves:
                assert isinstance(runner, CpuRunner)
                results = iter(runner.load(trial)[0].run(inputs, shield.would_raise, capture.delivery))
            else:
                results = iter(runner.run(trial, inputs, shield.would_raise))
        except LeavesInUseError:
            entry.has_fresh_leaves = entry.may_have_fresh_leaves = False
            return self._run_program(entry, capture, args, order)
        except InputsRefusedError:
            if not bound.epilogue.batches:
                raise
            entry.refuses_epilogue = True  # Parameters share memory, or their state is laid out differently.
            entry.runners.clear()
            return self._run_program(entry, capture, args, order)

        outputs = capture.unpack_outputs(results)
        if not entry.has_fresh_leaves:
            gradients = capture.unpack_gradients(results)
            if are_plain:
                accumulate_gradients(targets, gradients)
            else:
                ordered = in_hook_order(tensors, capture.hook_order)
                deliver_gradients([ordered[position] for position in capture.gradient_positions], gradients)
            if view and entry.may_have_fresh_leaves:  # With a view, the leaves are plain and had no gradients.
                entry.has_fresh_leaves = isinstance(runner, CpuRunner) and not capture.has_sparse_gradients
        if bound.host_steps:
            torch._foreach_add_(list(bound.host_steps), 1)
        updated = bound.epilogue.updated
        if view and view.are_all_native and len(updated) == len(targets):
            applied = Applied(next(results, None), is_complete=True)
        else:
            applied = Applied(next(results, None), [tensors[position] for position in updated])
        return outputs, StepOutcome(Mode.SCHEDULED, runner.size, 0, applied, runner, trial, runner.winner is EAGER)

    def _run_traced(self, args: Sequence[Any], order: StepOrder, mode: Mode) -> Ran:
        order.catch_up()
        return self.traced.run(args), StepOutcome(mode, eager_ops=self.traced.size)

    def _record(self, signature: Signature, args: Sequence[Any], order: StepOrder) -> Ran:
        order.catch_up()
        recording = Recording(self.traced, args)
        check_loss(loss := recording.outputs[self._loss_position])
        gradients = recording.backward({self._loss_position: scaled(torch.ones_like(loss), order.request.loss_scale)})
        if recording.problem:
            self.cache.retire(signature, recording.problem)
            self._context.fall_back(recording.problem)
        else:
            self.cache.keep(signature, recording.capture())
        tensors = in_hook_order(self.traced.tensors(args), recording.hook_order)
        deliver_gradients([tensors[position] for position in gradients], list(gradients.values()))
        outputs = [output.detach() if isinstance(output, torch.Tensor) else output for output in recording.outputs]
        return outputs, StepOutcome(Mode.REFUSED if recording.problem else Mode.RECORDED, eager_ops=self.traced.size)


class CpuWholeGraph(WholeGraph):
    lowering_class = CpuLowering

    def _runner_for(
        self, entry: CacheEntry, bound: BoundEpilogue, inputs: list[torch.Tensor], args: Sequence[Any], order: StepOrder
    ) -> Runner | None:
        if runner := entry.ready_runner(bound.epilogue):
            return runner
        order.catch_up()  # The self-check reads the weights.
        program = self._lowering_of(entry).program_with(bound.epilogue)
        try:
            return entry.checked_runner(bound.epilogue, inputs, lambda given: CpuRunner(program, self._context, given))
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            return None

"""A graph whose program is one run, with any backward pass inside it. It can be recorded dry, and run on a GPU."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.dynamo.undo import UndoneError
from opweave.capture.errors import UncapturableError
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.record.hollow import HollowRecorder
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Capture
from opweave.capture.record.symbolic import Rerecord
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.jit.program_cache import CacheEntry
from opweave.rewrites.recomputation import ordinary_peak_bytes
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cuda.device import kernel_settings
from opweave.runtime.cuda.first_run import Reference
from opweave.runtime.cuda.runner import CudaRunner
from opweave.runtime.cuda.updates import DeviceUpdates
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.runtime.runner import Runner

_MOST_CUDA_GRAPHS = 4
_TOO_MANY = f"shapes and settings beyond the first {_MOST_CUDA_GRAPHS}, since each CUDA graph keeps memory of its own"


class ProgramGraph(CapturedGraph):
    def __init__(
        self, traced: TracedGraph, context: StepContext, graph_break: str | None, is_whole: bool, rerecord: Rerecord
    ) -> None:
        """If it `is_whole`, it is all of the function, so the function itself can run in its place."""
        super().__init__(traced, context, graph_break, rerecord)
        self.is_whole = is_whole
        self.detaches = is_whole and context.settings.for_train_step
        if self.detaches:
            self.what = "this step"

    @abstractmethod
    def _dry_capture(self, args: Sequence[Any], recorder: Recorder) -> Capture:
        """It changes nothing. Raises `UncapturableError`."""

    @abstractmethod
    def _eager_passes(self, capture: Capture, args: Sequence[Any]) -> tuple[Outputs, dict[int, torch.Tensor]]:
        """The outputs, and the gradients by position. It makes no update, and leaves each `.grad` as it was."""

    def dry_entry(self, args: Sequence[Any]) -> CacheEntry:
        """Found, or recorded without a trace in the user's tensors. Use it with private draws."""
        signature = self.traced.signature(args)
        if entry := self.cache.find(signature, args):
            return entry
        try:
            return self.cache.keep(signature, self._dry_capture(args, Recorder(self.traced.device)))
        except UncapturableError as error:
            return self.cache.retire(signature, str(error))

    def exceeds_memory_limit(self, args: Sequence[Any]) -> bool:
        signature = self.traced.signature(args)
        if signature in self.cache.table.entries or self.traced.problem or self.traced.input_problem(args):
            return False
        return self._entry_beyond_memory_limit(signature, args) is not None

    def _entry_beyond_memory_limit(self, signature: Signature, args: Sequence[Any]) -> CacheEntry | None:
        """A custom operator must see only real calls."""
        limit_bytes = self.context.settings.memory_limit_bytes
        if limit_bytes is None or self.context.gpu or self.traced.has_custom_operators:
            return None
        try:
            with private_draws():
                capture = self._dry_capture(args, HollowRecorder())
        except Exception:  # The real recording will show the cause.
            return None
        return self.cache.keep(signature, capture) if ordinary_peak_bytes(capture.program) > limit_bytes else None

    def _run_graph(self, args: Sequence[Any]) -> Outputs:
        if self.is_whole:
            raise UndoneError
        return super()._run_graph(args)

    def _runner_for(
        self, entry: CacheEntry, capture: Capture, inputs: Sequence[torch.Tensor], args: Sequence[Any]
    ) -> Runner | None:
        """One whose next trial is safe to run; None if this call has to run eagerly."""
        runner: Runner | None
        if self.context.gpu:
            runner = self._cuda_runner(entry, capture, inputs, args)
        else:
            runner, was_ready = entry.cpu_runner(inputs, partial(self._new_cpu_runner, capture))
            self.is_steady &= was_ready
        if runner:
            self.runner, self.scheduled_ops = runner, runner.size
            self.is_steady &= runner.winner is not None and not runner.is_searching
        return runner

    def _new_cpu_runner(self, capture: Capture, operands: Sequence[torch.Tensor] | None) -> CpuRunner:
        self.context.catch_up()  # The self-check reads the weights.
        return CpuRunner(capture.program, self.context, operands)

    def _cuda_runner(
        self, entry: CacheEntry, capture: Capture, inputs: Sequence[torch.Tensor], args: Sequence[Any]
    ) -> CudaRunner | None:
        if capture.has_sparse_gradients:
            raise UnschedulableError("it has sparse gradients")
        if capture.effects.flags or capture.effects.with_new_data or capture.effects.made_leaves:
            raise UnschedulableError("on a GPU, it must not set .data or requires_grad")
        updates = entry.device_updates = entry.device_updates or DeviceUpdates(capture.program)
        batches = updates.batches_for(inputs)
        key: Hashable = batches, kernel_settings()
        if key not in entry.runners:
            if sum(len(other.runners) for other in self.cache.table.entries.values()) == _MOST_CUDA_GRAPHS:
                self.context.fallbacks[_TOO_MANY] = None
                return None
            entry.runners[key] = CudaRunner(updates, batches, inputs, self.context)
        runner: CudaRunner = entry.runners[key]
        if runner.is_verified(runner.trial):
            return runner
        if any(tensor.requires_grad and not are_plain_leaves([tensor]) for tensor in inputs):
            raise UnschedulableError("a tensor has hooks or a history, which checking a plan would set off")
        passes = partial(self._eager_passes, capture, args)
        try:
            with self.context.shield as shield:
                shield.hold()
                runner.verify(
                    runner.trial, inputs, Reference(capture, self.traced.names, passes, self.traced.optimizers)
                )
        except InputsRefusedError:
            del entry.runners[key]
            raise
        return runner

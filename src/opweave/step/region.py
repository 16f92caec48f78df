"""A captured piece of a model inside someone else's loop: its forward and its backward pass each run scheduled."""

import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.dynamo import WATCHED, graph_break_of, is_being_watched
from opweave.capture.errors import UncapturableError
from opweave.capture.guards import guarded_graph, skip_function
from opweave.capture.program import Ref
from opweave.capture.recording import Capture, Recording
from opweave.capture.traced import Signature, TracedGraph
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.search.trial import EAGER
from opweave.step.bridge import attach
from opweave.step.passes import EagerRerun, Pass, RecordedPass, ScheduledPass, YardstickPass
from opweave.step.program_cache import OVERLAPPING_INPUTS, CacheEntry, ProgramCache

_TIME_EAGER_EVERY = 16  # Timing its backward pass costs time, which a region that eager has won cannot afford often.


class Region:
    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None) -> None:
        self.traced, self.context = traced, context
        self.cache = ProgramCache(traced)
        self.fallbacks: dict[str, None] = {f"graph break: {graph_break}": None} if graph_break else {}
        self._breaks = 0 if graph_break is None else 1
        self.runner: CpuRunner | None = None  # The latest one used.
        self.scheduled_ops = 0  # In the latest call that was not made only for comparison.
        self._eager_s = 0.0  # When it was last timed.
        self.called_at = self.called_before = 0.0
        self.setup_s = 0.0
        self._lock = threading.RLock()  # Threads take turns, in both passes.
        # Dynamo shares a graph between models of one class; one parameter of each tells whom it has served.
        self.served: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    @property
    def settled(self) -> bool:
        if self.runner:
            return self.runner.winner is not None
        return any(entry.capture is None for entry in self.cache.table.entries.values())

    @property
    def is_searching(self) -> bool:
        return self.runner.tuner.is_searching if self.runner else not self.settled

    @property
    def eager_ops(self) -> int:
        """A graph break counts as one."""
        return self._breaks + (0 if self.scheduled_ops else self.traced.size)

    def __call__(self, *args: Any) -> Sequence[Any]:
        with self._lock:
            return self.traced.with_identities(self._run(args), args)

    def _run(self, args: Sequence[Any]) -> Sequence[Any]:
        self.called_before, self.called_at = self.called_at, time.perf_counter()
        self.scheduled_ops = 0
        tensors = self.traced.tensors(args)
        for tensor in tensors:
            if type(tensor) is torch.nn.Parameter:
                self.served[id(tensor)] = tensor
                break
        if is_being_watched():
            self.fallbacks[WATCHED] = None
            return self.traced.run(args)
        signature = self.traced.signature(args)
        entry = self.cache.find(signature, args)
        if entry is None:
            if self.cache.should_record(signature):
                return self._record(signature, args, tensors)
        elif entry.capture is None:
            self._fall_back(entry.problem)
        else:
            try:
                return self._run_scheduled(signature, entry, entry.capture, args, tensors)
            except InputsRefusedError:
                self._fall_back(OVERLAPPING_INPUTS)
            except UnschedulableError as error:
                self.retire(signature, str(error))
        return self.traced.run(args)

    def retire(self, signature: Signature, problem: str) -> None:
        self._fall_back(problem)
        self.cache.retire(signature, problem)
        self.runner = None

    def _fall_back(self, problem: str) -> None:
        self.fallbacks[problem] = None
        self.context.fall_back(problem, "part of the model")

    def _record(self, signature: Signature, args: Sequence[Any], tensors: list[torch.Tensor]) -> Sequence[Any]:
        if self.traced.returns_aliases:
            self.retire(signature, "it returns tensors that need gradients and share memory")
            return self.traced.run(args)
        rerun = EagerRerun(self.traced, args, tensors)
        recording = Recording(self.traced, args)
        recorded = RecordedPass(recording, partial(self._keep, signature))
        self.setup_s += time.perf_counter() - self.called_at
        if not any(recording.differentiable):
            self._keep(signature, recording)
        return self._attach(signature, recorded, rerun, tensors)

    def _keep(self, signature: Signature, recording: Recording) -> None:
        if recording.problem:
            self.retire(signature, recording.problem)
        elif signature not in self.cache.table.entries:
            self.cache.keep(signature, recording.capture())

    def _run_scheduled(
        self,
        signature: Signature,
        entry: CacheEntry,
        capture: Capture,
        args: Sequence[Any],
        tensors: list[torch.Tensor],
    ) -> Sequence[Any]:
        try:
            runner = entry.ready_runner(None) or entry.checked_runner(None, tensors, partial(self._prepare, capture))
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            return self.traced.run(args)
        self.runner, trial = runner, runner.trial
        if runner.winner is EAGER and self._can_skip_timing(runner):
            runner.finished(EAGER, self._eager_s)
            return self.traced.run(args)
        rerun = EagerRerun(self.traced, args, tensors) if capture.seeded else None
        forward: Pass
        if trial is EAGER:
            forward = YardstickPass(self.traced, args, capture, partial(self._timed_eager, runner))
        else:
            forward = ScheduledPass(capture, runner, trial, tensors)
        self.scheduled_ops = 0 if runner.winner is EAGER else runner.size
        return self._attach(signature, forward, rerun, tensors)

    def _can_skip_timing(self, runner: CpuRunner) -> bool:
        is_due = not self._eager_s or self.cache.table.calls % _TIME_EAGER_EVERY == 0
        return not (is_due or runner.tuner.is_racing)

    def _timed_eager(self, runner: CpuRunner, seconds: float) -> None:
        self._eager_s = seconds
        runner.finished(EAGER, seconds)

    def _prepare(self, capture: Capture, operands: Sequence[torch.Tensor] | None) -> CpuRunner:
        counts = len(self.traced.tensor_positions), sum(type(output) is Ref for output in capture.outputs)
        runner = CpuRunner(capture.program, self.context, operands, counts if capture.seeded else None)
        self.setup_s += time.perf_counter() - self.called_at
        return runner

    def _attach(
        self, signature: Signature, forward: Pass, rerun: EagerRerun | None, tensors: list[torch.Tensor]
    ) -> Sequence[Any]:
        return attach(forward, rerun, tensors, partial(self._on_rerun, signature), self._lock)

    def _on_rerun(self, signature: Signature, seeded: tuple[int, ...], cause: str | None) -> None:
        """A rerun costs a second forward pass, so a shape that would need it regularly runs eagerly instead."""
        entry = self.cache.table.entries.get(signature)
        if cause:
            self.retire(signature, cause)
        elif entry and entry.capture and entry.capture.seeded != seeded:
            self.retire(signature, "its backward passes start from different outputs")


def region_of(module: torch.fx.GraphModule, context: StepContext) -> Region:
    """Call this from a Dynamo backend."""
    try:
        traced = guarded_graph(module)
    except UncapturableError as error:
        context.fall_back(str(error), "part of the model")
        skip_function(str(error))
    return Region(traced, context, graph_break_of(module))

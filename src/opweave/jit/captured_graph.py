"""What every graph that Dynamo calls does: find the program for these inputs, or record one, and run it."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opweave.capture.dynamo.data_writes import note_writes
from opweave.capture.dynamo.thread_state import WATCHED, is_being_watched
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.recording import Capture
from opweave.capture.record.symbolic import Rerecord
from opweave.capture.tracing_time import tracing
from opweave.jit.program_cache import NEW_SHAPES, NOT_YET, OVERLAPPING_INPUTS, CacheEntry, ProgramCache
from opweave.machine.forks import recover_after_forks, was_abandoned
from opweave.reports.report import Report
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import custom_operator_may_be_waiting
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cuda.runner import CudaRunner
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.runtime.runner import Runner
from opweave.search.referee import Referee
from opweave.search.trial import Standing

Outputs = Sequence[Any]


class CapturedGraph(ABC):
    what = "part of this function"  # For warnings.
    eager_won = False  # In a race of this graph alone.

    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None, rerecord: Rerecord) -> None:
        self.traced, self.context = traced, context
        resizes = context.settings.may_resize and context.gpu is None
        self.cache = ProgramCache(traced, type(self).__name__, resizes, rerecord)
        self.graph_break = graph_break and f"graph break: {graph_break}"
        self.fallbacks = {self.graph_break: 0.0} if self.graph_break else {}  # With the seconds that ran eagerly.
        self.is_steady = False  # Whether the latest call ran as later ones will.
        self.runner: Runner | None = None  # The latest one used.
        self.scheduled_ops = 0  # In the latest call that was not made only for comparison.
        self.called_at = self.called_before = self.returned_at = 0.0
        self._has_given_up = False
        self._lock = threading.RLock()  # Threads take turns.
        recover_after_forks(self)

    @property
    def forms(self) -> list["CapturedGraph"]:
        """Itself, and any that has run in its place."""
        return [self]

    @property
    def is_searching(self) -> bool:
        if self.runner:
            return self.runner.is_searching
        return not self._has_given_up and all(entry.capture for entry in self.cache.table.entries.values())

    @property
    def has_program(self) -> bool:
        return self.runner is not None

    @property
    def remembered_s(self) -> tuple[float, float] | None:
        return self.runner.remembered_s if isinstance(self.runner, CpuRunner) else None

    @property
    def own_race(self) -> Referee | None:
        """One that is so close to a race of the whole call that none is needed."""
        return None

    def usual_backward_s(self, in_eager: bool) -> float:
        """Of a backward pass that follows the latest call."""
        return 0.0

    def claim_backward_s(self) -> float:
        """What such passes have taken since this was last asked."""
        return 0.0

    def remember(self, captured_s: float, eager_s: float) -> None:
        if isinstance(self.runner, CpuRunner):
            self.runner.remember(captured_s, eager_s)

    def search_again(self) -> None:
        if isinstance(self.runner, CpuRunner):
            self.runner.search_again()

    def make_room(self, for_eager: bool) -> None:
        if isinstance(self.runner, CpuRunner):
            self.runner.make_room(for_eager)

    def unload(self) -> None:
        """Eager has won for good, so a CUDA graph's memory is of no use."""
        if isinstance(self.runner, CudaRunner):
            self.runner.unload()

    def described(self, report: Report, standing: Standing | None) -> Report:
        if not isinstance(runner := self.runner, CudaRunner):
            return report
        return replace(report, gpu=runner.facts(standing), gpu_profile=runner.profile(), planned=runner.picture())

    @property
    def eager_ops(self) -> int:
        """A graph break counts as one."""
        return bool(self.graph_break) + (0 if self.scheduled_ops else self.traced.size)

    def __call__(self, *args: Any) -> Outputs:
        if custom_operator_may_be_waiting():
            return self._run_graph(args)
        with self._lock:
            self.begin_call()
            if written := self.traced.written_through_data:
                note_writes(args[position] for position in written)
            if is_being_watched():
                self.fallbacks.setdefault(WATCHED, 0.0)
                outputs = self._run_eagerly(args)
            else:
                outputs = self.run(args)
            self.returned_at = time.perf_counter()
            return self.traced.with_identities(outputs, args)

    def begin_call(self) -> None:
        self.called_before, self.called_at = self.called_at, time.perf_counter()
        self.scheduled_ops, self.is_steady = 0, True

    def begin_audit(self, args: Sequence[Any]) -> None:
        """For a call in which the user's own code runs in its place."""
        self.begin_call()
        note_writes(args[position] for position in self.traced.written_through_data)
        self.is_steady, self.returned_at = False, self.called_at

    def run(self, args: Sequence[Any]) -> Outputs:
        """Finds the program for these inputs, or records one, and runs it."""
        signature = self.traced.signature(args)
        entry = self.cache.find(signature, args, may_wait=not self.context.settings.strict)
        if entry is NOT_YET:
            self.is_steady = False
            return self._run_eagerly(args)
        if entry is None:
            if not self._should_record(signature):
                return self._run_rare_shape(args)
            self.is_steady = False
            if (entry := self._entry_beyond_memory_limit(signature, args)) is None:
                self.context.catch_up()
                return self._record(signature, args)
        if entry.capture is None:
            return self._run_without_program(args, entry.problem)
        try:
            return self._run_program(signature, entry, entry.capture, args)
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            problem = None
        except InputsRefusedError:
            problem = OVERLAPPING_INPUTS
        except UnschedulableError as error:
            self.retire(signature, problem := str(error))
        self.scheduled_ops = 0
        return self._run_without_program(args, problem) if problem else self._run_eagerly(args)

    def _should_record(self, signature: Signature) -> bool:
        return self.cache.table.should_record(signature) or self.context.recomputes

    def _entry_beyond_memory_limit(self, signature: Signature, args: Sequence[Any]) -> CacheEntry | None:
        """One that was recorded without running the call, if a real recording would pass the limit."""
        return None

    @abstractmethod
    def _record(self, signature: Signature, args: Sequence[Any]) -> Outputs:
        """Run the call for real, and keep its program."""

    @abstractmethod
    def _run_program(self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]) -> Outputs:
        """If it raises one of the runners' errors, nothing has run."""

    def retire(self, signature: Signature, problem: str) -> None:
        self.cache.retire(signature, problem)
        self.runner = None
        self._fall_back(problem)

    def give_up(self, problem: str) -> None:
        self.close()
        self._has_given_up = True
        self._fall_back(problem)

    def close(self) -> None:
        self.cache.clear()
        self.runner = None

    def _recover_in_child(self) -> None:
        if was_abandoned(self._lock):
            self.context.close()

    def _fall_back(self, problem: str) -> None:
        self.fallbacks.setdefault(problem, 0.0)
        (self.context.warn if problem == NEW_SHAPES else self.context.fall_back)(problem, self.what)

    def _run_without_program(self, args: Sequence[Any], problem: str) -> Outputs:
        self._fall_back(problem)
        outputs = self._run_eagerly(args)
        self.fallbacks[problem] += time.perf_counter() - self.called_at
        return outputs

    def _run_rare_shape(self, args: Sequence[Any]) -> Outputs:
        if (problem := self.cache.why_hopeless()) is None:
            return self._run_eagerly(args)
        self._has_given_up, self.runner = True, None
        return self._run_without_program(args, problem)

    def _run_eagerly(self, args: Sequence[Any]) -> Outputs:
        return self._run_graph(args)

    def _run_graph(self, args: Sequence[Any]) -> Outputs:
        return self.traced.run(args)


def called_since(graphs: Sequence[CapturedGraph], began: float) -> list[CapturedGraph]:
    """Those of the call that has just ended. The Python after each is put down to its graph break."""
    active = [form for graph in graphs for form in graph.forms if form.called_at >= began]
    if any(graph.graph_break for graph in active):
        active.sort(key=lambda graph: graph.called_at)
        resumed = [*(graph.called_at for graph in active[1:]), time.perf_counter()]
        for graph, resumed_at in zip(active, resumed, strict=True):
            if graph.graph_break:
                graph.fallbacks[graph.graph_break] += max(resumed_at - graph.returned_at - tracing.unclaimed_s, 0.0)
    return active

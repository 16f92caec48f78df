"""What the graphs that Dynamo calls from a user's function have in common: a cache, a turn to run, and a record."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from opweave.capture.dynamo.data_writes import note_writes
from opweave.capture.dynamo.entrance import WATCHED, is_being_watched
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.record.symbolic import Rerecord
from opweave.capture.tracing_time import tracing
from opweave.jit.program_cache import NEW_SHAPES, ProgramCache
from opweave.machine.forks import recover_after_forks, was_abandoned
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import custom_operator_may_be_waiting
from opweave.runtime.cpu.runner import CpuRunner

Graph = TypeVar("Graph", bound="CapturedGraph")


class CapturedGraph(ABC):
    what = "part of this function"  # For warnings.

    def __init__(self, traced: TracedGraph, context: StepContext, graph_break: str | None, rerecord: Rerecord) -> None:
        self.traced, self.context = traced, context
        self.cache = ProgramCache(traced, context.settings.may_resize, rerecord)
        self.graph_break = graph_break and f"graph break: {graph_break}"
        self.fallbacks = {self.graph_break: 0.0} if self.graph_break else {}  # With the seconds that ran eagerly.
        self.is_steady = False  # Whether the latest call ran as later ones will.
        self.runner: CpuRunner | None = None  # The latest one used.
        self.scheduled_ops = 0  # In the latest call that was not made only for comparison.
        self.called_at = self.called_before = self.returned_at = 0.0
        self._has_given_up = False
        self._lock = threading.RLock()  # Threads take turns.
        recover_after_forks(self)

    @property
    def settled(self) -> bool:
        if self.runner:
            return self.runner.winner is not None
        return self._has_given_up or any(entry.capture is None for entry in self.cache.table.entries.values())

    @property
    def is_searching(self) -> bool:
        return self.runner.tuner.is_searching if self.runner else not self.settled

    @property
    def eager_ops(self) -> int:
        """A graph break counts as one."""
        return bool(self.graph_break) + (0 if self.scheduled_ops else self.traced.size)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if custom_operator_may_be_waiting():
            return self.traced.run(args)
        with self._lock:
            self.called_before, self.called_at = self.called_at, time.perf_counter()
            self.scheduled_ops, self.is_steady = 0, True
            if written := self.traced.written_through_data:
                note_writes(args[position] for position in written)
            if is_being_watched():
                self.fallbacks.setdefault(WATCHED, 0.0)
                outputs = self._run_eagerly(args)
            else:
                outputs = self._run(args)
            self.returned_at = time.perf_counter()
            return self.traced.with_identities(outputs, args)

    def retire(self, signature: Signature, problem: str) -> None:
        self.cache.retire(signature, problem)
        self.runner = None
        self._fall_back(problem)

    def search_again(self) -> None:
        if self.runner:
            self.runner.tuner.search_again()

    def close(self) -> None:
        self.cache.clear()
        self.runner = None

    def _recover_in_child(self) -> None:
        if was_abandoned(self._lock):
            self.context.close()

    @abstractmethod
    def _run(self, args: Sequence[Any]) -> Sequence[Any]: ...

    def _fall_back(self, problem: str) -> None:
        self.fallbacks.setdefault(problem, 0.0)
        (self.context.warn if problem == NEW_SHAPES else self.context.fall_back)(problem, self.what)

    def _run_eagerly(self, args: Sequence[Any], problem: str | None = None) -> Sequence[Any]:
        if problem is None:
            return self.traced.run(args)
        self._fall_back(problem)
        outputs = self.traced.run(args)
        self.fallbacks[problem] += time.perf_counter() - self.called_at
        return outputs

    def _run_rare_shape(self, args: Sequence[Any]) -> Sequence[Any]:
        if problem := self.cache.why_hopeless():
            self._has_given_up, self.runner = True, None
        return self._run_eagerly(args, problem)


def called_since(graphs: Sequence[Graph], began: float) -> list[Graph]:
    """Those of the call that has just ended. The Python after each is put down to its graph break."""
    active = [graph for graph in graphs if graph.called_at >= began]
    if any(graph.graph_break for graph in active):
        active.sort(key=lambda graph: graph.called_at)
        resumed = [*(graph.called_at for graph in active[1:]), time.perf_counter()]
        for graph, resumed_at in zip(active, resumed, strict=True):
            if graph.graph_break:
                graph.fallbacks[graph.graph_break] += max(resumed_at - graph.returned_at - tracing.unclaimed_s, 0.0)
    return active

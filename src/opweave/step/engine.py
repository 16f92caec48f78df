"""What the graphs of one step share: settings, searches, and the record of what ran eagerly."""

import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from opweave.capture.selfcheck.checker import SelfCheck
from opweave.core.errors import OpweaveError, OpweaveWarning
from opweave.core.topology import Topology
from opweave.machine.cores import choose_topology
from opweave.search.race import Request
from opweave.search.tuner import Tuner

_NEARBY_FACTOR = 4.0  # Shapes whose work differs by less than this share one search.


@dataclass(frozen=True)
class Settings:
    schedule: str = "auto"
    threads: int | None = None
    memory_limit_bytes: int | None = None
    strict: bool = False
    parallel: bool = False  # Then eager cannot win: it would not overlap with communication.


class Engine:
    def __init__(self, settings: Settings, warned: set[str] | None = None) -> None:
        self.warned = set() if warned is None else warned
        self.settings = settings
        self.quiet = False  # One warning has already said that the step runs partly eagerly.
        self.fallbacks: dict[str, None] = {}
        self.self_check = SelfCheck()
        self._tuners: dict[Hashable, list[Tuner]] = {}
        self._topologies: dict[tuple[int, int], Topology] = {}  # By process and torch's thread count.

    @property
    def topology(self) -> Topology:
        process, allowed = key = os.getpid(), torch.get_num_threads()
        if key not in self._topologies:
            threads = self.settings.threads
            if threads and any(other != process for other, _ in self._topologies):
                threads = min(threads, allowed)  # OpenMP hangs in a forked child that uses its parent's team.
            self._topologies[key] = choose_topology(threads, allowed)
        return self._topologies[key]

    def fall_back(self, reason: str, what: str = "this step") -> None:
        if self.settings.strict:
            raise OpweaveError(f"Cannot schedule {what}: {reason}. Without strict=True it would run eagerly.")
        self.fallbacks[reason] = None
        if not self.quiet:
            self._warn_once(reason, f"opweave runs {what} eagerly: {reason}.")

    @contextmanager
    def deterministic_threads(self) -> Iterator[None]:
        """In deterministic mode the parts of a step that run eagerly must use the plan's thread count too."""
        before, wanted = torch.get_num_threads(), len(self.topology.cores)
        if wanted != before:
            torch.set_num_threads(wanted)
        try:
            yield
        finally:
            if wanted != before:
                torch.set_num_threads(before)

    def exceed_memory(self, excess: str) -> None:
        if self.settings.strict:
            raise OpweaveError(f"{excess}. Raise memory_limit or use a smaller batch.")
        self._warn_once("memory", f"{excess}. opweave will use no more than that.")

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned:
            self.warned.add(subject)
            warnings.warn(message, OpweaveWarning, stacklevel=3)

    def tuner_for(self, request: Request) -> Tuner:
        """Graphs with the same operators and edges, and nearby shapes, are tuned as one."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        eager_may_win = not (self.settings.strict or self.settings.parallel)
        if deterministic:
            return Tuner(request, torch.__version__, eager_may_win, deterministic)
        structure = tuple(
            tuple((op.type, op.inputs, op.after, op.kernels) for op in graph.ops) for graph in request.graphs
        )
        family = self._tuners.setdefault((structure, request.topology), [])
        for tuner in family:
            if 1 / _NEARBY_FACTOR < estimate_s(request) / estimate_s(tuner.request) < _NEARBY_FACTOR:
                return tuner
        family.append(Tuner(request, torch.__version__, eager_may_win, deterministic))
        return family[-1]

    def close(self) -> None:
        self._tuners.clear()


def estimate_s(request: Request) -> float:
    return sum(op.estimate_s for op in request.graphs[0].ops)

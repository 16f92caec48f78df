"""What the programs of one step share: settings, searches, the self-check, and the record of what ran eagerly."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from opweave.capture.user_warnings import warn_user
from opweave.core.errors import OpweaveError
from opweave.core.topology import Topology
from opweave.core.units import format_bytes
from opweave.machine.cores import choose_topology
from opweave.reports.audits import Audits
from opweave.rewrites.selfcheck.checker import SelfCheck
from opweave.runtime.cpu.build import build_name
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.interrupts import InterruptShield
from opweave.runtime.untimed import prepare_to_repeat, timing_may_decide
from opweave.search.request import NEARBY_FACTOR, Request, Verdict
from opweave.search.search import decide_without_timing
from opweave.search.tuner import Tuner

if TYPE_CHECKING:  # They import only if torch's private parts are in place.
    from opweave.capture.record.recording import Capture
    from opweave.runtime.cpu.runner import CpuRunner


@dataclass(frozen=True)
class Settings:
    schedule: str = "auto"
    threads: int | None = None
    memory_limit_bytes: int | None = None
    strict: bool = False
    parallel: bool = False  # Then eager cannot win, and verdicts are final: calls also wait for other ranks.
    for_train_step: bool = False  # Then a whole graph's results are detached.
    is_unasked: bool = False  # Under `enable()`. Then it gives no warnings, and never runs in pieces.

    @property
    def may_resize(self) -> bool:
        """Whether one plan may serve many shapes. A limit on memory is checked for each, and ranks cut each apart."""
        return self.memory_limit_bytes is None and not self.parallel


class Interleaver(Protocol):
    """A parallel strategy, which has work to do between the parts of a step and may still owe the weights an update."""

    def catch_up(self) -> None:
        """Make the weights final. It is called before anything else reads them."""

    def run_in_pieces(
        self, runner: "CpuRunner", capture: "Capture", inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        """Run the program and accumulate its gradients. Returns the graph's outputs, or None to decline."""


class StepContext:
    def __init__(self, settings: Settings, warned: set[str] | None = None) -> None:
        prepare_to_repeat()
        self.warned = set() if warned is None else warned
        self.settings = settings
        self.quiet = settings.is_unasked  # Or one warning has already said that the step runs partly eagerly.
        self.gpu: Gpu | None = None  # Set once the work is known to be on one.
        self.shield = InterruptShield()
        self.interleaver: Interleaver | None = None  # Set during a call that it may cut into pieces.
        self.recomputes = False  # Then eager would pass the memory limit, so it is not raced.
        self.has_saved_time: Callable[[], bool] = lambda: True  # Whoever keeps the account replaces it.
        self.fallbacks: dict[str, None] = {}
        self.self_check, self.audits = SelfCheck(build_name), Audits()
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

    def catch_up(self) -> None:
        if self.interleaver:
            self.interleaver.catch_up()

    def fall_back(self, reason: str, what: str = "this step") -> None:
        if self.settings.strict:
            raise OpweaveError(f"Cannot schedule {what}: {reason}. Without strict=True it would run eagerly.")
        self.warn(reason, what)

    def warn(self, reason: str, what: str = "this step") -> None:
        """For what `strict` allows too."""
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

    def check_memory_limit(self, needed_bytes: int, least_bytes: int | None = None) -> None:
        """Tell the user if even eager's order needs more. `least_bytes` would do with recomputation."""
        limit_bytes = self.settings.memory_limit_bytes
        if limit_bytes is not None and needed_bytes > limit_bytes:
            excess = f"memory_limit is {format_bytes(limit_bytes)}, but "
            if least_bytes is not None and least_bytes < needed_bytes:
                excess += f"recomputing activations would take {format_bytes(least_bytes)}, and without that "
            self.exceed_memory(f"{excess}even in eager's order the step needs {format_bytes(needed_bytes)}")

    def exceed_memory(self, excess: str) -> None:
        if self.settings.strict:
            raise OpweaveError(f"{excess}. Raise memory_limit or use a smaller batch.")
        self.warn_of_memory(f"{excess}. opweave will use no more than that.")

    def warn_of_memory(self, message: str) -> None:
        self._warn_once("memory", message)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self.warned and not self.settings.is_unasked:
            self.warned.add(subject)
            warn_user(message)

    def tuner_for(self, request: Request) -> Tuner:
        """Graphs with the same operators and edges, and nearby shapes, are tuned as one."""
        if not timing_may_decide():
            as_eager = torch.are_deterministic_algorithms_enabled()
            return self._new_tuner(request, decide_without_timing(request, as_eager))
        structure = tuple(
            tuple((op.type, op.inputs, op.after, op.kernels) for op in graph.ops) for graph in request.graphs
        )
        family = self._tuners.setdefault((structure, request.topology), [])
        for tuner in family:
            if 1 / NEARBY_FACTOR < request.estimate_s / tuner.request.estimate_s < NEARBY_FACTOR:
                return tuner
        family.append(self._new_tuner(request))
        return family[-1]

    def _new_tuner(self, request: Request, fixed: Verdict | None = None) -> Tuner:
        may_refine = (lambda: True) if self.settings.strict else self.has_saved_time
        return Tuner(request, build_name(), fixed, is_final=self.settings.parallel, may_refine=may_refine)

    def close(self) -> None:
        self._tuners.clear()

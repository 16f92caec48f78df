"""Runs trials, and takes the machine's changing speed out of their times.

A shared machine's speed drifts by more than most settings gain, and starting a script takes far longer than timing it.
So the first trial stays, held between two steps, as a yardstick: each later one takes short turns with it, and is
timed relative to it. They never run at once. There is no yardstick if two copies would not fit, or would clash.
"""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from opweave.machine.quota import memory_quota_bytes
from opweave.tune.trial import Problem, TrialProcess

_LEAST_TURNS, _MOST_TURNS = 3, 6
_ROOM_FOR_COPIES = 3


@dataclass(frozen=True)
class TrialResult:
    step_s: float | None
    duration_s: float
    problem: Problem | None = None
    status: int | None = None  # If it ended by itself.
    output: str = ""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrialRunner:
    command: Sequence[str]
    folder: Path
    pattern: re.Pattern[str] | None = None
    whole_process: bool = False
    least_s: float = 1.0  # Of steps, after the warm-up.
    interrupts: int = 0  # A signal handler counts them.
    _yardstick: tuple[TrialProcess, float] | None = None  # With its first step time.

    def __enter__(self) -> "TrialRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_yardstick()

    @property
    def has_yardstick(self) -> bool:
        return self._yardstick is not None

    def _drop_yardstick(self) -> None:
        yardstick, self._yardstick = self._yardstick, None
        if yardstick:
            yardstick[0].end()

    def run(self, variables: Mapping[str, str], limit_s: float, task: str = "") -> TrialResult:
        began, stays = time.monotonic(), False
        trial = TrialProcess(self.command, variables, task, self.pattern, self.folder, lambda: self.interrupts)
        try:
            least_s = None if self.whole_process else self.least_s / (3 if self._yardstick else 1)
            step_s, problem = trial.watch(least_s, began + limit_s)
            run_s = time.monotonic() - began
            trial.hold()
            if step_s and self._yardstick:
                step_s = self._relative_s(trial, *self._yardstick, began + limit_s) or step_s
            status, facts = trial.family.status, trial.facts() | {"run_s": run_s}
            if step_s and task == "inspect" and status is None and (stays := self._may_stay(trial, facts, step_s)):
                self._yardstick = trial, step_s
        finally:
            if not stays:
                trial.end()
        if self._yardstick and not stays and (status or problem == "hung") and task != "backend":
            self._drop_yardstick()  # It may hold a port or a lock.
            return self.run(variables, began + limit_s - time.monotonic(), task)
        if status:
            step_s, problem = None, "failed"
        elif status == 0 and self.whole_process:
            step_s, problem = run_s, None
        output = trial.events.tail.decode(errors="replace")
        return TrialResult(step_s, time.monotonic() - began, problem, status, output, facts)

    def _may_stay(self, trial: TrialProcess, facts: dict[str, Any], step_s: float) -> bool:
        fits = _ROOM_FOR_COPIES * trial.family.resident_bytes() < min(
            psutil.virtual_memory().available, memory_quota_bytes()
        )
        return fits and facts.get("ranks", 1) == 1 and step_s < self.least_s and not trial.events.prints_figures

    def _relative_s(
        self, trial: TrialProcess, yardstick: TrialProcess, first_s: float, deadline: float
    ) -> float | None:
        ratios, began = list[float](), time.monotonic()
        while len(ratios) < _LEAST_TURNS or (len(ratios) < _MOST_TURNS and time.monotonic() < began + 3 * self.least_s):
            usual_s, own_s = (one.turn_s(self.least_s / _MOST_TURNS, deadline) for one in (yardstick, trial))
            if not usual_s or not own_s:
                break
            ratios.append(own_s / usual_s)
        if yardstick.family.status is not None:
            self._drop_yardstick()
        return first_s * median(ratios) if ratios else None

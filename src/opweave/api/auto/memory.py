"""Lets eager operators reuse memory, in a job that spends its time in page faults.

malloc hands large blocks back to the system, so every step faults their pages in again. The executor's allocator keeps
them. No arithmetic changes, so this also serves the code that cannot be captured.
"""

import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch

from opweave.api.auto.candidate import fault_in_opweave
from opweave.core.signals import handlers_errors_postponed

_WINDOW_S, _WINDOWS = 0.4, 3
_LEAST_FAULTS_PER_S, _LEAST_SYSTEM_SHARE = 10_000, 0.02
_MOST_NEW_PAGES = 0.25  # Of the faults. Those of a process that is still growing will end by themselves.


class _Usage(NamedTuple):
    """Of the calling thread."""

    at: float
    system_s: float
    faults: int
    resident_pages: int  # Of the process.


def _usage() -> _Usage:
    import resource  # Windows lacks it.

    own = resource.getrusage(resource.RUSAGE_THREAD)
    resident_pages = int(Path("/proc/self/statm").read_bytes().split()[1])
    return _Usage(time.perf_counter(), own.ru_stime, own.ru_minflt, resident_pages)


class MemoryReuse:
    def __init__(self) -> None:
        self.is_on = False
        self.reason = ""  # Why it cannot be turned on.
        self.own_cost_s = 0.0
        self._gain_s = 0.0
        self._most_pages = 0
        self._latest: _Usage | None = None
        self._shares: deque[float] = deque(maxlen=_WINDOWS)  # Of system time, in successive windows with many faults.

    @property
    def gain_s(self) -> float:
        """The system time that the job would have needed at its earlier rate, less what it has needed."""
        return max(self._gain_s, 0.0)

    @property
    def saved_s(self) -> float:
        return self.gain_s - self.own_cost_s

    def look(self) -> None:
        """Call it often, from the job's thread."""
        before = self._latest
        if (before and time.perf_counter() < before.at + _WINDOW_S) or self.reason or sys.platform != "linux":
            return
        with handlers_errors_postponed():
            try:
                self._end_window(before)
            except Exception as error:
                self.reason = fault_in_opweave(error)

    def _end_window(self, before: _Usage | None) -> None:
        self._latest = now = _usage()
        if before is None:
            return
        seconds, system_s = now.at - before.at, now.system_s - before.system_s
        faults, self._most_pages = now.faults - before.faults, max(self._most_pages, before.resident_pages)
        is_growing = now.resident_pages - self._most_pages > _MOST_NEW_PAGES * faults
        if self.is_on:
            self._gain_s += min(self._shares) * seconds - system_s
        elif is_growing or faults < _LEAST_FAULTS_PER_S * seconds or system_s < _LEAST_SYSTEM_SHARE * seconds:
            self._shares.clear()
        else:
            self._shares.append(system_s / seconds)
            if len(self._shares) == _WINDOWS:
                self._turn_on()

    def _turn_on(self) -> None:
        began = time.perf_counter()
        from opweave.runtime.cpu.build import executor_problem

        self.reason = executor_problem() or ""
        if not self.reason:
            torch.ops.opweave.recycle_everywhere(True)
            self.is_on = True
        self._latest = _usage()
        self.own_cost_s += self._latest.at - began

    def turn_off(self) -> None:
        if self.is_on:
            torch.ops.opweave.recycle_everywhere(False)
        self.is_on, self._latest = False, None
        self._shares.clear()

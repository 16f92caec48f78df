"""What one kind of call has gained or lost against eager, over the whole run."""

import enum
import math
from dataclasses import dataclass, fields
from typing import Protocol

from opweave.reports.report import GraphRow
from opweave.search.trial import Standing

_CALLS_BETWEEN_VALUATIONS = 16


class Role(enum.Enum):
    EAGER = enum.auto()  # It ran as it would have without opweave.
    SETUP = enum.auto()  # It was recorded, checked, profiled or raced.
    STEADY = enum.auto()  # It ran under the winning plan.


class Judge(Protocol):
    def standing(self) -> Standing | None: ...


@dataclass
class _Sums:
    """Of calls, without their tracing."""

    calls: int = 0
    seconds: float = 0.0
    as_eager_s: float = 0.0  # What eager would have taken, by the speed-up that was measured at the time.


class Account:
    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0
        self.scheduled_fraction = 0.0
        self.one_off_s = 0.0  # Work beside the calls' own, such as tracing.
        self._eager, self._setup, self._steady, self._unvalued = _Sums(), _Sums(), _Sums(), _Sums()
        self._fastest_s = math.inf
        self._standing: Standing | None = None

    def add(self, role: Role, seconds: float, judge: Judge | None) -> None:
        self.calls += 1
        sums = self._unvalued if role is Role.STEADY else self._setup if role is Role.SETUP else self._eager
        sums.calls += 1
        sums.seconds += seconds
        if seconds < self._fastest_s:
            self._fastest_s = seconds
        if judge and (self._standing is None or sums.calls % _CALLS_BETWEEN_VALUATIONS == 0):
            self._value(judge.standing())

    def absorb(self, other: "Account") -> None:
        self.calls += other.calls
        self.one_off_s += other.one_off_s
        for name in ("_eager", "_setup", "_steady", "_unvalued"):
            _add_to(getattr(self, name), getattr(other, name))
        self._fastest_s = min(self._fastest_s, other._fastest_s)

    def saved_s(self) -> float | None:
        """None if it runs scheduled and has never been timed against eager."""
        self._value(None)
        if self._unvalued.calls:
            return None
        eager_s = self.row().eager_s or self._fastest_s  # Without a yardstick, no gain is claimed.
        lost_in_setup_s = self._setup.seconds - self._setup.calls * eager_s if self._setup.calls else 0.0
        return self._steady.as_eager_s - self._steady.seconds - lost_in_setup_s - self.one_off_s

    def row(self) -> GraphRow:
        self._value(None)
        steady, standing = self._steady, self._standing
        step_s = eager_s = None
        if standing and (standing.eager_won or not steady.calls):
            step_s, eager_s = standing.step_s, standing.eager_s
        elif steady.calls:
            step_s, eager_s = steady.seconds / steady.calls, steady.as_eager_s / steady.calls
        return GraphRow(self.name, self.calls, step_s, eager_s, self.scheduled_fraction)

    def _value(self, standing: Standing | None) -> None:
        self._standing = standing = standing or self._standing
        if standing:
            self._unvalued.as_eager_s = self._unvalued.seconds * standing.eager_s / standing.step_s
            _add_to(self._steady, self._unvalued)
            self._unvalued = _Sums()


def _add_to(total: _Sums, part: _Sums) -> None:
    for field in fields(total):
        setattr(total, field.name, getattr(total, field.name) + getattr(part, field.name))

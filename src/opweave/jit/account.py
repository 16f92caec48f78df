"""What one kind of call has gained or lost against eager over the whole run, and how sure that is."""

import enum
import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple, Protocol

import numpy as np

from opweave.reports.report import GraphRow
from opweave.search.referee import Referee
from opweave.search.trial import EAGER, Standing, Trial

_CALLS_BETWEEN_VALUATIONS = 16
# As logarithms: how far eager's true time may be from that in a first race, and from that in probes which agree.
_DOUBT_OF_A_RACE, _LEAST_DOUBT = 0.35, 0.2
# One-off work also costs time that no call shows: in collecting its garbage, and when the process exits.
_UNSEEN_SHARE = 0.25
_USUAL_SPEEDUP = 2.0


class Role(enum.Enum):
    EAGER = enum.auto()  # It ran as it would have without opweave.
    SETUP = enum.auto()  # It was recorded, checked, profiled or raced.
    STEADY = enum.auto()  # It ran under the winning plan.

    @classmethod
    def of(cls, arm: Trial, referee: Referee, is_steady: bool) -> "Role":
        if not referee.settled or arm is not referee.winner:
            return cls.SETUP
        if arm is EAGER:
            return cls.EAGER
        return cls.STEADY if is_steady else cls.SETUP


class Judge(Protocol):
    def standing(self) -> Standing | None: ...


class Estimate(NamedTuple):
    seconds: float = 0.0
    low_s: float = 0.0  # The true value should lie between these two, nine times in ten.
    high_s: float = 0.0

    def plus(self, other: "Estimate") -> "Estimate":
        """The errors of one machine's timings go together, so they add up in full."""
        return Estimate(*(own + its for own, its in zip(self, other, strict=True)))

    @classmethod
    def of_eager(cls, seconds: float, standing: Standing) -> "Estimate":
        doubt = _DOUBT_OF_A_RACE
        if (count := len(standing.speedups)) > 1:
            spread = float(np.log(standing.speedups).std(ddof=1))  # `statistics` would take 0.1 ms, in fractions.
            doubt = math.hypot(_LEAST_DOUBT, 2 * spread / math.sqrt(count))
        elif count:
            doubt = fmean([_DOUBT_OF_A_RACE, _LEAST_DOUBT])
        return cls(seconds, seconds * math.exp(-doubt), seconds * math.exp(doubt))


@dataclass
class _Sums:
    """Of calls, without their tracing."""

    calls: int = 0
    seconds: float = 0.0

    def add(self, calls: int, seconds: float) -> None:
        self.calls += calls
        self.seconds += seconds


class Account:
    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0
        self.scheduled_fraction = 0.0
        self.one_off_s = 0.0  # Work beside the calls' own, such as tracing.
        self._setup, self._steady = _Sums(), _Sums()
        self._latest_sums: _Sums | None = None
        self._valued_s = 0.0  # Of the steady calls: the time that `_as_eager` stands for.
        self._as_eager = Estimate()  # By the speed-up that was measured at the time.
        self._setup_calls_s: deque[float] = deque(maxlen=64)
        self._plain_s = 0.0  # Of the latest call that ran eagerly.
        self._judge: Judge | None = None
        self._standing: Standing | None = None
        self._valued_at = 0

    def add(self, role: Role, seconds: float, judge: Judge | None, calls: int = 1) -> None:
        self.calls += calls
        if role is Role.EAGER:
            self._plain_s, self._latest_sums = seconds / calls, None
        else:
            self._latest_sums = self._steady if role is Role.STEADY else self._setup
            self._latest_sums.add(calls, seconds)
        if role is Role.SETUP:
            self._setup_calls_s.append(seconds / calls)
        self._judge = judge or self._judge
        if self.calls - self._valued_at >= _CALLS_BETWEEN_VALUATIONS:
            self._valued_at = self.calls
            standing = self._latest_standing()
            if standing and len(standing.speedups) > 1:  # Until then a later probe may know better.
                self._as_eager, self._valued_s = self._steady_as_eager(standing), self._steady.seconds

    def add_later(self, seconds: float) -> None:
        """To the latest call."""
        if self._latest_sums:
            self._latest_sums.add(0, seconds)
        if self._latest_sums is self._setup:
            self._setup_calls_s[-1] += seconds

    def absorb(self, other: "Account") -> None:
        self.calls += other.calls
        self.one_off_s += other.one_off_s
        self._setup.add(other._setup.calls, other._setup.seconds)
        self._steady.add(other._steady.calls, other._steady.seconds)
        self._setup_calls_s += other._setup_calls_s

    def saved(self) -> Estimate | None:
        """None if it runs scheduled and has never been timed against eager."""
        standing, spent_s = self._latest_standing(), self._steady.seconds + self._setup.seconds + self.one_off_s
        spent = Estimate(-spent_s, -spent_s - _UNSEEN_SHARE * self.one_off_s, -spent_s)
        if standing is None:
            return None if self._steady.calls else spent.plus(self._setup_before_any_race())
        setup = Estimate.of_eager(self._setup.calls * self._setup_call_as_eager_s(standing), standing)
        return self._steady_as_eager(standing).plus(setup).plus(spent)

    def has_saved_time(self) -> bool:
        return (saved := self.saved()) is not None and saved.seconds > 0

    def _setup_call_as_eager_s(self, standing: Standing) -> float:
        """As a later call. But those may be far larger, and none has gained more than the race has shown."""
        later_s, speedup = self.row().eager_s or 0.0, max(standing.eager_s / standing.step_s, 1.0)
        return fmean([min(later_s, seconds * speedup) for seconds in self._setup_calls_s] or [later_s])

    def _setup_before_any_race(self) -> Estimate:
        """As eager. No gain is claimed, but eager may be slower: as in the first, cold calls, or as in most races."""
        calls, calls_s = self._setup.calls, self._setup_calls_s
        if not calls_s:
            return Estimate()
        usual_s, least_s = (min(calls * seconds, self._setup.seconds) for seconds in (median(calls_s), min(calls_s)))
        may_be_faster = self.scheduled_fraction > 0
        return Estimate(
            usual_s, least_s, max(usual_s * (_USUAL_SPEEDUP if may_be_faster else 1), calls * self._plain_s)
        )

    def row(self) -> GraphRow:
        steady, standing = self._steady, self._latest_standing()
        step_s = eager_s = None
        if standing and (standing.eager_won or not steady.calls):
            step_s, eager_s = standing.step_s, standing.eager_s
        elif standing:
            step_s, eager_s = steady.seconds / steady.calls, self._steady_as_eager(standing).seconds / steady.calls
        return GraphRow(self.name, self.calls, step_s, eager_s, self.scheduled_fraction)

    def _latest_standing(self) -> Standing | None:
        self._standing = (self._judge and self._judge.standing()) or self._standing
        return self._standing

    def _steady_as_eager(self, standing: Standing) -> Estimate:
        rest_s = (self._steady.seconds - self._valued_s) * standing.eager_s / standing.step_s
        return self._as_eager.plus(Estimate.of_eager(rest_s, standing))

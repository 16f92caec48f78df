"""Finds the fastest of a few ways to do the same work, from real calls: kernels, plans, bucket plans, or eager.

The arms take turns in rounds, and are compared only within a round, so that a change in load falls on all alike.
An arm drops out when it is behind the leader by more than the noise, or differs from it by too little to matter.
Ties go to the first arm. A race also ends when it has lost too much time, so long steps get fewer rounds.
Load that comes and goes in time with the rounds would fool it; `watch.py` is there to notice.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from statistics import fmean, median
from typing import Generic, NamedTuple, TypeVar

Arm = TypeVar("Arm", bound=Hashable)

FEWEST_ROUNDS = 2
# As logarithms of the ratio of two arms' times.
_MUST_GAIN, _NEGLIGIBLE, _PLAINLY_BEHIND = 0.01, 0.02, 0.25
_MOST_LOST_CALLS, _ALWAYS_AFFORDABLE_S = 12, 0.1
_LONG_CALL_S, _FAR_BEHIND = 0.3, 1.4  # Such calls outlast most noise, so one round can decide.
_VISIT_S, _MOST_TIMED = 0.02, 16
_CLOCK_TICK_S = 1e-9


class Pace(NamedTuple):
    """In each round, an arm makes this many calls in a row."""

    warm_ups: int = 1  # Another arm has had the caches, and perhaps the memory.
    timed: int = 2
    most_rounds: int = 12

    @classmethod
    def for_calls_of(cls, seconds: float) -> "Pace":
        """A visit lasts several of the system's time slices, so that a short call shows what load costs it."""
        timed = min(max(round(_VISIT_S / seconds), 2), _MOST_TIMED)
        return cls(1 + timed // 4, timed)

    @classmethod
    def warm_for_calls_of(cls, seconds: float) -> "Pace":
        """After a pause, eager needs several short calls to get its memory and its caches back."""
        timed = cls.for_calls_of(max(seconds, _CLOCK_TICK_S)).timed
        return cls(timed - 1, timed)

    @property
    def calls(self) -> int:
        return self.warm_ups + self.timed


def typical_s(calls_s: Sequence[float]) -> float:
    """The mean without the slowest call. Stalls count if they keep happening, which a median would hide."""
    return max(fmean(sorted(calls_s)[:-1] or calls_s), _CLOCK_TICK_S)


class Race(Generic[Arm]):
    """Run `arm`, and `observe` how long it took, until `is_over`."""

    def __init__(
        self,
        arms: Sequence[Arm],
        pace: Pace,
        yardsticks: Collection[Arm] = (),
        pool: Callable[[list[float]], Sequence[float]] = list,
    ) -> None:
        """`yardsticks` are timed but cannot win. Ranks that must agree sum each round's times in `pool`."""
        self.arms, self._pace, self._yardsticks, self._pool = list(arms), pace, yardsticks, pool
        self.running = list(arms)
        self.arm = self.leader = arms[0]
        self.is_over = len(arms) == 1
        self.lost_s = 0.0  # Against running each round's fastest arm throughout.
        self._rounds: list[dict[Arm, float]] = []
        self._calls_s: dict[Arm, list[float]] = {}  # Of this round.

    @property
    def has_leader(self) -> bool:
        return self.is_over or len(self._rounds) >= FEWEST_ROUNDS

    @property
    def calls_left_in_visit(self) -> int:
        return self._pace.calls - len(self._calls_s.get(self.arm, ()))

    def observe(self, seconds: float) -> None:
        calls_s = self._calls_s.setdefault(self.arm, [])
        calls_s.append(seconds)
        if len(calls_s) < self._pace.calls:
            return
        if len(self._calls_s) < len(self.running):
            self.arm = self.running[len(self._calls_s)]
            return
        self._end_round()
        self.arm = self.leader if self.is_over else self.running[0]

    def seconds(self) -> dict[Arm, float]:
        """Each arm's time for a call, all as if under the leader's load. Empty before the first round has ended."""
        if not self._rounds:
            return {}
        leader_s = median(times_s[self.leader] for times_s in self._rounds)
        return {arm: leader_s * math.exp(median(self._lags(arm, self.leader))) for arm in self.arms}

    def _end_round(self) -> None:
        visits, self._calls_s = list(self._calls_s.values()), {}
        own_s = [typical_s(calls_s[self._pace.warm_ups :]) for calls_s in visits]
        *times_s, spent_s = self._pool([*own_s, sum(map(sum, visits))])
        self._rounds.append(dict(zip(self.running, times_s, strict=True)))
        self.lost_s += spent_s - min(times_s) * self._pace.calls * len(visits)

        contenders = [arm for arm in self.running if arm not in self._yardsticks]
        favourite = contenders[0]
        fastest = min(contenders, key=lambda arm: median(self._lags(arm, favourite)))
        self.leader = fastest if median(self._lags(favourite, fastest)) > _MUST_GAIN else favourite
        others_s = [seconds for arm, seconds in self._rounds[-1].items() if arm != self.leader]
        if min(others_s, default=0.0) > max(_LONG_CALL_S, _FAR_BEHIND * self._rounds[-1][self.leader]):
            self.is_over = True
        elif len(self._rounds) >= FEWEST_ROUNDS:
            self.running = [arm for arm in contenders if arm == self.leader or self._may_catch_up(arm)]
            self.is_over = len(self.running) == 1
            self.is_over |= self.lost_s > max(_MOST_LOST_CALLS * min(times_s), _ALWAYS_AFFORDABLE_S)
        self.is_over |= len(self._rounds) == self._pace.most_rounds

    def _lags(self, arm: Arm, other: Arm) -> list[float]:
        """For each round that both ran in: the logarithm of how many times longer `arm` took."""
        shared = [times_s for times_s in self._rounds if arm in times_s and other in times_s]
        return [math.log(times_s[arm] / times_s[other]) for times_s in shared]

    def _may_catch_up(self, arm: Arm) -> bool:
        lags = self._lags(arm, self.leader)
        if min(lags) > _PLAINLY_BEHIND:
            return False
        lag, rounds = median(lags), len(lags)
        spread = 1.5 * fmean(abs(one - lag) for one in lags)  # Stands in for the standard deviation, despite outliers.
        students_t = 2 + 4 / (rounds - 1) ** 2  # Near its 95th percentile.
        noise = students_t * spread / math.sqrt(rounds)
        is_behind, is_alike = lag > noise, abs(lag) + noise < _NEGLIGIBLE
        return not (is_behind or is_alike)

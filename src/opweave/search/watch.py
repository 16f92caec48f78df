"""Lets a race's winner stand until it is shown wrong.

The winner's own calls are timed for nothing. When they drift, it races those rivals that have ever been faster than it
is now. Load can also change a rival alone, so all are probed now and then, for about 0.5% of the time; if it costs
little, three times early on too, since the reported speed-up rests on it. If calls get much faster
than when the arms were prepared, the machine was disturbed then, and the arms themselves are in doubt.
"""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import Generic

from opweave.search.race import Arm, Pace, Race, typical_s

DRIFT = 1.3
PATIENCE = 3  # Windows of calls in a row that must all have drifted.
_MOST_PATIENCE = 8
_WINDOW_S, _SHORTEST_WINDOW, _LONGEST_WINDOW = 2.0, 4, 24
_PROBING_SHARE, _FEWEST_CALLS_BETWEEN_PROBES = 0.005, 300
_FIRST_PROBE_AFTER_AN_UPSET = 150
# Eager's first calls in a visit find its memory given back, so only a long visit shows its usual time.
_EARLY_PROBES_AFTER, _EARLY_PROBE_S, _LONG_VISITS = (24, 100, 300), 0.1, range(6, 41)
_CHALLENGES = 0.97  # A probed rival that takes less than this of the winner's time gets a race.
_RATIOS_KEPT = 5


class Watch(Generic[Arm]):
    """Run `arm`, and `observe` how long it took, for ever or until `is_outdated`."""

    def __init__(
        self,
        seconds: Mapping[Arm, float],
        winner: Arm,
        yardsticks: Collection[Arm] = (),
        prepared_s: Mapping[Arm, float] | None = None,
        restarts: int = 0,
    ) -> None:
        """`seconds` are the race's times, the favourite's first; `prepared_s`, those when the arms were prepared.

        With each of the `restarts` that an outdated watch has already caused, the next takes twice as long.
        """
        self.arm = self.winner = winner
        self.is_outdated = False
        self._winner_s = self._usual_s = seconds[winner]
        self._ratios = {arm: deque([own_s / seconds[winner]], _RATIOS_KEPT) for arm, own_s in seconds.items()}
        self._best_s, self._prepared_s = dict(seconds), prepared_s or seconds
        self._yardsticks = yardsticks
        self._race: Race[Arm] | None = None
        self._probe: Race[Arm] | None = None
        self._window: list[float] = []
        self._window_calls = _window_calls(self._winner_s)
        self._patience = PATIENCE
        self._since_race_s: deque[float] = deque(maxlen=_MOST_PATIENCE)  # By window, as is the next.
        self._since_start_s: deque[float] = deque(maxlen=PATIENCE * 2**restarts)
        self._probes = self._long_probes = 0
        self._calls_to_probe = self._calls_between_probes(lost_s=0.0)
        if winner != next(iter(seconds)):  # The favourite seldom loses on a quiet machine.
            self._calls_to_probe = min(self._calls_to_probe, _FIRST_PROBE_AFTER_AN_UPSET)

    @property
    def is_racing(self) -> bool:
        return self._race is not None

    @property
    def calls_left_in_visit(self) -> int:
        """Until then `arm` stays as it is."""
        return self._race.calls_left_in_visit if self._race else max(self._window_calls - len(self._window), 1)

    def seconds(self) -> dict[Arm, float]:
        """The winner's recent time for a call, and each rival's in the ratio that races and probes have shown."""
        return {arm: self._winner_s * median(ratios) for arm, ratios in self._ratios.items()}

    def long_ratios(self, arm: Arm) -> list[float]:
        """How many times as long as the winner the arm took, in the probes that gave it time to warm up."""
        return list(self._ratios[arm])[-self._long_probes :] if self._long_probes else []

    def pass_over(self, calls_s: Sequence[float]) -> None:
        """A quicker `observe` for calls that end no visit, while no race is on."""
        self._window += calls_s

    def observe(self, seconds: float) -> None:
        if (race := self._race) is None:
            self._window.append(seconds)
            if len(self._window) >= self._window_calls:
                self._end_window()
            return
        race.observe(seconds)
        self.arm = race.arm
        if race.is_over:
            self.arm, self._race = self.winner, None
            self._best_s |= {arm: min(own_s, self._best_s[arm]) for arm, own_s in race.seconds().items()}
            (self._end_probe if race is self._probe else self._end_race)(race)

    def _end_window(self) -> None:
        window, self._window = self._window, []
        self._winner_s = median(window)
        self._window_calls = _window_calls(self._winner_s)
        self._calls_to_probe -= len(window)
        self._since_race_s.append(typical_s(window))
        self._since_start_s.append(typical_s(window))
        if len(self._since_start_s) == self._since_start_s.maxlen:
            self.is_outdated = max(self._since_start_s) * DRIFT < self._prepared_s[self.winner]
        recent_s = list(self._since_race_s)[-self._patience :]
        has_drifted = min(recent_s) > self._usual_s * DRIFT or max(recent_s) * DRIFT < self._usual_s
        if len(recent_s) == self._patience and has_drifted:
            self._usual_s = median(recent_s)
            self._race_against([arm for arm, best_s in self._best_s.items() if best_s < self._usual_s])
        elif self._calls_to_probe <= 0 and len(self._ratios) > 1:
            arms = list(dict.fromkeys([self.winner, *self._ratios]))
            self._race = self._probe = Race(
                arms, (self._long_pace() or Pace.for_calls_of(self._winner_s))._replace(most_rounds=1)
            )

    def _race_against(self, arms: Sequence[Arm]) -> None:
        if rivals := [arm for arm in arms if arm != self.winner and arm not in self._yardsticks]:
            self._race = Race([self.winner, *rivals], Pace.for_calls_of(self._winner_s))

    def _end_probe(self, probe: Race[Arm]) -> None:
        seconds = probe.seconds()
        ratios = {arm: own_s / seconds[self.winner] for arm, own_s in seconds.items()}
        is_long = self._long_pace() is not None
        supersedes_the_race = is_long and not self._long_probes
        for arm, ratio in ratios.items():
            if supersedes_the_race:
                self._ratios[arm].clear()
            self._ratios[arm].append(ratio)
        self._probes += 1
        self._long_probes += is_long
        self._calls_to_probe = self._calls_between_probes(probe.lost_s)
        self._race_against([arm for arm, ratio in ratios.items() if ratio < _CHALLENGES])

    def _end_race(self, race: Race[Arm]) -> None:
        raced_s = race.seconds()
        scale = raced_s[self.winner] / self._winner_s
        seconds = {arm: own_s * scale for arm, own_s in self.seconds().items()} | raced_s
        if race.leader == self.winner:  # A false alarm: be slower to raise the next.
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        else:
            self._patience, self._usual_s = PATIENCE, seconds[race.leader]
            self._since_start_s.clear()
        self.arm = self.winner = race.leader
        self._winner_s = seconds[race.leader]
        self._ratios = {arm: deque([own_s / self._winner_s], _RATIOS_KEPT) for arm, own_s in seconds.items()}
        self._since_race_s.clear()
        self._long_probes = 0

    def _excess(self) -> float:
        """What one call of every rival loses, in calls of the winner."""
        return sum(max(median(ratios) - 1, 0) for ratios in self._ratios.values())

    def _long_pace(self) -> Pace | None:
        """None unless the winner's lead is clear, and long visits are cheap."""
        if (excess := self._excess()) < DRIFT - 1:
            return None
        calls = min(int(_EARLY_PROBE_S / (excess * self._winner_s)), _LONG_VISITS[-1])
        return Pace(calls // 2, calls - calls // 2) if calls in _LONG_VISITS else None

    def _calls_between_probes(self, lost_s: float) -> float:
        """By what the latest probe lost, or what the next is likely to. The winner warms up again too."""
        pace = self._long_pace()
        if pace and self._probes < len(_EARLY_PROBES_AFTER):
            return _EARLY_PROBES_AFTER[self._probes]
        lost_calls = (
            max(self._excess() * (pace or Pace.for_calls_of(self._winner_s)).calls, lost_s / self._winner_s) + 1
        )
        return max(lost_calls / _PROBING_SHARE, _FEWEST_CALLS_BETWEEN_PROBES)


def _window_calls(call_s: float) -> int:
    return min(max(round(_WINDOW_S / call_s), _SHORTEST_WINDOW), _LONGEST_WINDOW)

"""The trials' times, and which differences between them are more than noise.

Noise is taken to multiply, so everything is done on logarithms. Its size is pooled over all repeated settings,
and a few imagined repeats of the usual size, since a short budget has hardly any of its own.
"""

import math
from statistics import fmean

from opweave.tune.settings import Setting

_USUAL_NOISE, _USUAL_PAIRED_NOISE, _USUAL_REPEATS = 0.12, 0.06, 4
_LEAST_GAIN = 1.02
CONFIDENCE = 0.9
_FALSE_GAINS, _LOOKS = 0.05, 3  # The final has two contenders, and is looked at after each round.


class Scores:
    def __init__(self) -> None:
        self.paired = False  # Whether trials are timed against a yardstick.
        self.times_s: dict[Setting, list[float]] = {}
        self._fresh_from: dict[Setting, int] = {}

    def add(self, setting: Setting, step_s: float) -> None:
        self.times_s.setdefault(setting, []).append(step_s)

    def begin_final(self) -> None:
        """The finalists were chosen for their luck too, so from here on only their new trials count."""
        self._fresh_from = {setting: len(times) for setting, times in self.times_s.items()}

    def _logs(self, setting: Setting) -> list[float]:
        times_s = self.times_s[setting]
        fresh = times_s[self._fresh_from.get(setting, 0) :]
        return [math.log(step_s) for step_s in (fresh if len(fresh) > 1 else times_s)]

    def step_s(self, setting: Setting) -> float:
        return math.exp(fmean(self._logs(setting)))

    def ranked(self) -> list[Setting]:
        return sorted(self.times_s, key=lambda setting: (self.step_s(setting), setting.changes()))

    def _margin(self, variance_share: float, chance: float) -> float:
        """The logarithm that noise passes with this chance."""
        from scipy.special import stdtrit  # type: ignore[import-untyped]

        groups = [[math.log(step_s) for step_s in times] for times in self.times_s.values()]
        freedom = _USUAL_REPEATS + sum(len(logs) - 1 for logs in groups)
        squares = _USUAL_REPEATS * (_USUAL_PAIRED_NOISE if self.paired else _USUAL_NOISE) ** 2
        squares += sum((log - fmean(logs)) ** 2 for logs in groups for log in logs)
        return float(stdtrit(freedom, 1 - chance)) * math.sqrt(variance_share * squares / freedom)

    def interval_s(self, setting: Setting) -> tuple[float, float]:
        factor = math.exp(self._margin(1 / len(self._logs(setting)), (1 - CONFIDENCE) / 2))
        return self.step_s(setting) / factor, self.step_s(setting) * factor

    def beats(self, one: Setting, other: Setting) -> bool:
        """Beyond noise. One that has not been tried afresh was picked from many, and must clear a higher bar."""
        confirmed = len(self.times_s[one]) - self._fresh_from.get(one, len(self.times_s[one])) > 1
        chance = _FALSE_GAINS / (_LOOKS if confirmed else max(len(self.times_s), _LOOKS))
        margin = self._margin(1 / len(self._logs(one)) + 1 / len(self._logs(other)), chance)
        return math.log(self.step_s(other) / self.step_s(one)) > max(margin, math.log(_LEAST_GAIN))

"""Ratios of times, with the interval that should hold the true one 19 times in 20.

A pair of processes counts once, however many turns it took: each process settles on its own plan, and more turns say
nothing about the plans that it did not choose. The arithmetic is on logarithms, so a ratio and its inverse agree.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

from scipy.special import stdtrit

_CONFIDENCE = 0.95


class Interval(NamedTuple):
    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.3f} ({self.low:.3f} to {self.high:.3f})"


def ratio_of_turns(own_s: Sequence[float], other_s: Sequence[float]) -> float:
    """Of one pair. Turns are compared within their round, so a change in load falls on both alike."""
    return math.exp(median(math.log(own / other) for own, other in zip(own_s, other_s, strict=True)))


def interval_of(*models: Sequence[float]) -> Interval:
    """The geometric mean of the models, from each one's ratios in at least two pairs, by Welch's t."""
    logarithms = [[math.log(ratio) for ratio in ratios] for ratios in models]
    centre = fmean(map(fmean, logarithms))
    variances = [variance(own) / len(own) for own in logarithms]  # Of each model's mean.
    margin = 0.0
    if total := sum(variances):
        freedom = total**2 / sum(part**2 / (len(own) - 1) for part, own in zip(variances, logarithms, strict=True))
        margin = stdtrit(freedom, (1 + _CONFIDENCE) / 2) * math.sqrt(total) / len(models)
    return Interval(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))

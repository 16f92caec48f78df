"""Compares predictions and their intervals with what was measured."""

from collections.abc import Mapping, Sequence
from statistics import mean, median
from typing import NamedTuple


class Outcome(NamedTuple):
    measured: float
    predicted: float
    interval: Sequence[float]

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def print_accuracy(groups: Mapping[str, Sequence[Outcome]]) -> None:
    print("\n| | runs | mean error | worst | in the interval | its median half-width |\n|---|---:|---:|---:|---:|---:|")
    for name, outcomes in groups.items():
        errors = [abs(outcome.error) for outcome in outcomes]
        inside = mean(low <= measured <= high for measured, _, (low, high) in outcomes)
        width = median((high - low) / 2 / predicted for _, predicted, (low, high) in outcomes)
        print(f"| {name} | {len(errors)} | {mean(errors):.1%} | {max(errors):.1%} | {inside:.0%} | {width:.1%} |")

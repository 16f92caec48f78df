"""Tells whether a bet can pay before the job ends, where something says when that will be.

An earlier run of the job says so, and so does a learning rate that falls towards zero in a straight line. Set-up and
gain are rough estimates, fitted to `benchmarks/speed/unchanged.py`. They only keep back a bet that would plainly lose.
"""

import math
import time
from collections import deque
from functools import cache
from typing import Any

import torch

_FIXED_S, _PER_WEIGHT_S, _CALLS_SPENT = 3.0, 0.025, 7  # Of the set-up. Checks, profile and race cost so many calls.
_SHARE_WITH_CACHE = 0.35
_SHARE_IN_PRODUCTS, _REST_SHRINKS_TO = 0.65, 0.45
_PRODUCT_SIZE, _PRODUCT_ROUNDS = 640, 4
_MOST_GROUPS = 64


class RateWatch:
    """Follows the learning rate of each group of parameters."""

    def __init__(self) -> None:
        self._steps: dict[int, deque[tuple[float, float]]] = {}  # The latest times and rates, by a parameter's id.

    def note(self, parameters: Any, rate: Any) -> None:
        if type(rate) is float and type(parameters) is list and parameters:
            if len(self._steps) > _MOST_GROUPS:
                self._steps.clear()
            self._steps.setdefault(id(parameters[0]), deque(maxlen=3)).append((time.perf_counter(), rate))

    def seconds_left(self) -> float | None:
        """None unless every rate in use is on its way to zero. It is 0 until a third step shows whether it is."""
        now = time.perf_counter()
        in_use = [steps for steps in self._steps.values() if len(steps) > 1 and _is_in_use(steps, now)]
        forecasts = [_seconds_until_zero(steps) for steps in in_use]
        known = [seconds for seconds in forecasts if seconds is not None]
        return max(known) if known and len(known) == len(forecasts) else None


def _is_in_use(steps: deque[tuple[float, float]], now: float) -> bool:
    latest_at = steps[-1][0]
    return now - latest_at < 3 * (latest_at - steps[0][0])


def _seconds_until_zero(steps: deque[tuple[float, float]]) -> float | None:
    times, rates = zip(*steps, strict=True)
    fall = rates[0] - rates[1]
    if fall <= 0:
        return None
    if len(steps) < 3:
        return 0.0
    if not math.isclose(fall, rates[1] - rates[2], rel_tol=1e-6):
        return None
    return float(rates[2] / fall * (times[2] - times[0]) / 2)


def set_up_s(weights: int, call_s: float, is_cached: bool) -> float:
    return (_FIXED_S + _PER_WEIGHT_S * weights + _CALLS_SPENT * call_s) * (_SHARE_WITH_CACHE if is_cached else 1)


def would_save(needed_s: float, work_s: float, speedup: float | None) -> bool:
    """Whether scheduling so much of eager's work saves `needed_s`. The `speedup` is that of an earlier run."""
    if speedup:
        return work_s * (1 - 1 / speedup) >= needed_s
    return work_s * _share_saved(1.0) >= needed_s or work_s * _share_saved(_product_speedup()) >= needed_s


def _share_saved(product_speedup: float) -> float:
    return 1 - _SHARE_IN_PRODUCTS / product_speedup - (1 - _SHARE_IN_PRODUCTS) * _REST_SHRINKS_TO


@cache
def _product_speedup() -> float:
    """Of our kernel over torch's. It is about 2 where MKL leaves the widest vectors unused, and otherwise near 1."""
    from opweave.runtime.cpu.build import executor_problem

    if executor_problem():
        return 1.0
    matrix = torch.ones(_PRODUCT_SIZE, _PRODUCT_SIZE, dtype=torch.float32, device="cpu")

    def least_s(multiply: Any) -> float:
        times_s = []
        for _ in range(_PRODUCT_ROUNDS):
            began = time.perf_counter()
            multiply(matrix, matrix)
            times_s.append(time.perf_counter() - began)
        return min(times_s)

    with torch.autocast("cpu", enabled=False):
        return max(least_s(torch.mm) / least_s(torch.ops.opweave.matmul.default), 1.0)

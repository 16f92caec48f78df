"""Tells whether a bet can pay before the job ends, where something says when that will be.

An earlier run of the job says so, and so does a learning rate that falls towards zero in a straight line. Set-up and
gain are rough estimates, fitted to `benchmarks/speed/unchanged.py`. They only keep back a bet that would plainly lose.
"""

import math
import time
from collections import defaultdict, deque
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_FIXED_S, _PER_WEIGHT_S, _CALLS_SPENT = 3.0, 0.025, 9  # Of the set-up. Checks, profile and race cost so many calls.
_SHARE_WITH_CACHE = 0.35
_SHARE_IN_PRODUCTS, _REST_SHRINKS_TO = 0.65, 0.45
_PRODUCT_SIZE, _PRODUCT_ROUNDS = 640, 4
_MOST_GROUPS, _MOST_MISSED_STEPS = 64, 6
_ROUNDING_OF_FALLS = 1e-3  # A rate may be a float32.


class _Rates:
    """Of one group of parameters."""

    def __init__(self) -> None:
        self._first_at = self._latest_at = time.perf_counter()
        self._latest: deque[float] = deque(maxlen=3)
        self._steps = 0

    def add(self, rate: float) -> None:
        self._latest.append(rate)
        self._latest_at = time.perf_counter()
        self._steps += 1

    @property
    def _step_s(self) -> float:
        return (self._latest_at - self._first_at) / (self._steps - 1)

    def is_in_use(self) -> bool:
        return self._steps > 1 and time.perf_counter() - self._latest_at < _MOST_MISSED_STEPS * self._step_s

    def seconds_until_zero(self) -> float | None:
        falls = [before - after for before, after in pairwise(self._latest)]
        if falls[0] <= 0 or not math.isclose(falls[0], falls[-1], rel_tol=_ROUNDING_OF_FALLS):
            return None
        return self._latest[-1] / falls[0] * self._step_s if falls[1:] else 0.0


class RateWatch:
    """Follows the learning rate of each group of parameters."""

    def __init__(self) -> None:
        self._groups: defaultdict[int, _Rates] = defaultdict(_Rates)  # By the id of its first parameter.

    def note(self, parameters: Any, rate: Any) -> None:
        is_number = isinstance(rate, float | np.floating) or (type(rate) is torch.Tensor and rate.is_cpu)
        if is_number and type(parameters) is list and parameters:
            if len(self._groups) > _MOST_GROUPS:
                self._groups.clear()
            self._groups[id(parameters[0])].add(rate.item() if type(rate) is torch.Tensor else float(rate))

    def seconds_left(self) -> float | None:
        """None unless every rate in use is on its way to zero. It is 0 until a third step shows whether it is."""
        forecasts = [rates.seconds_until_zero() for rates in self._groups.values() if rates.is_in_use()]
        known = [seconds for seconds in forecasts if seconds is not None]
        return max(known) if known and len(known) == len(forecasts) else None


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


def weights_times_rows(module: torch.nn.Module, arguments: Any) -> int:
    """A call's work without a timing. An integer is taken for a token, and so for a row."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and not leaf.is_nested]
    rows = [math.prod(tensor.shape[:-1] if tensor.is_floating_point() else tensor.shape) for tensor in tensors]
    return sum(map(torch.numel, torch.nn.Module.parameters(module))) * max(rows, default=1)

"""Measures how fast each rank computes. All repeat the same work at once, as they would compute in training."""

import time
from collections.abc import Callable, Sequence

from opweave.runtime.comm.peers import Peers

_WINDOWS, _WINDOW_S = 2, 0.4
_LEAST_WORK_S = 5e-3  # Below this, messages decide a step's time.
_UNEQUAL = 1.35  # Equal machines differ by less, and a cut that follows their noise would stay for good.


def measure_speeds(peers: Peers, work: Callable[[], object], profiled_s: float) -> tuple[float, ...]:
    """By rank, where 1 takes `profiled_s` for the work. Empty unless a rank is clearly slower in every window."""
    if profiled_s < _LEAST_WORK_S or not peers.others:
        return ()
    peers.summed([0.0])  # They begin together.
    return speeds_from([peers.gathered(_mean_s(work)) for _ in range(_WINDOWS)], profiled_s)


def speeds_from(windows_s: Sequence[Sequence[float]], profiled_s: float) -> tuple[float, ...]:
    """`windows_s` has each rank's time for the work, in each window."""
    lags = [[seconds / min(window) for seconds in window] for window in windows_s]
    slowness = [lag if lag > _UNEQUAL else 1.0 for lag in map(min, zip(*lags, strict=True))]
    if max(slowness) == 1:
        return ()
    return tuple(profiled_s / min(map(min, windows_s)) / own for own in slowness)


def _mean_s(work: Callable[[], object]) -> float:
    """By the clock: a rank that shares its core has quick operators, and waits between them."""
    began, runs = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - began) < _WINDOW_S:
        work()
        runs += 1
    return elapsed_s / runs

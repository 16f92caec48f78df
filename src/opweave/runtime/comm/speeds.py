"""Measures how fast each rank computes. All repeat the same work at once, as they would compute in training."""

from collections.abc import Callable, Sequence
from statistics import median

from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.traffic import mean_time_s

_WINDOW_S, _MOST_WINDOWS = 0.4, 10
_LEAST_WORK_S = 5e-3  # Below this, messages decide a step's time.
_UNEQUAL = 1.35  # Equal machines differ by less, and a cut that follows their noise would stay for good.


def measure_speeds(peers: Peers, work: Callable[[], object], profiled_s: float) -> tuple[float, ...]:
    """By rank, where 1 takes `profiled_s` for the work. Empty as soon as no rank looks clearly slower."""
    if profiled_s < _LEAST_WORK_S or not peers.others:
        return ()
    peers.summed([0.0])  # They begin together.
    # By the clock: a rank that shares its core has quick operators, and waits between them.
    windows_s = [peers.gathered(mean_time_s(work, _WINDOW_S))]
    while (speeds := speeds_from(windows_s, profiled_s)) and len(windows_s) < _MOST_WINDOWS:
        windows_s.append(peers.gathered(mean_time_s(work, _WINDOW_S)))
    return speeds


def speeds_from(windows_s: Sequence[Sequence[float]], profiled_s: float) -> tuple[float, ...]:
    """`windows_s` has each rank's time for the work, in each window."""
    typical_s = list(map(median, zip(*windows_s, strict=True)))
    fastest_s = min(typical_s)
    if max(typical_s) <= _UNEQUAL * fastest_s:
        return ()
    return tuple(profiled_s / (own_s if own_s > _UNEQUAL * fastest_s else fastest_s) for own_s in typical_s)

"""How long operators take at each thread count, or on each kind of device."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.cluster import Cluster

Curve = Mapping[int, float]  # Sampled thread count -> seconds.


def curve_s(curve: Curve, threads: int) -> float:
    """Interpolate in 1 / threads, which is exact under Amdahl's law. Nothing is gained past the last sample."""
    if threads in curve:
        return curve[threads]
    counts = sorted(curve)
    position = bisect_left(counts, threads)
    if position == len(counts):
        return curve[counts[-1]]
    if position == 0:
        return curve[counts[0]] * counts[0] / threads
    low, high = counts[position - 1], counts[position]
    share = (1 / low - 1 / threads) / (1 / low - 1 / high)
    return curve[low] + share * (curve[high] - curve[low])


class DeviceTimes(NamedTuple):
    """Operator v takes by_kind[v][kind[d]] / speed[d] on device d: infinity where its kind is forbidden."""

    by_kind: Floats
    kind: Ints
    speed: Floats

    def placed(self, devices: Ints) -> Floats:
        return self.by_kind[np.arange(len(devices)), self.kind[devices]] / self.speed[devices]


@dataclass(frozen=True)
class Costs:
    curves: tuple[Curve, ...] = ()  # One per operator, measured with the machine otherwise idle.
    interference: float = 0.0  # How much longer operators take when every core runs one of its own.
    handoff_s: float = 0.0  # Until a result from another lane is seen.
    switch_s: float = 0.0  # Until a core can work in a lane of another width.
    seconds: tuple[float | Mapping[str, float], ...] = ()  # On a device of speed 1; a map is by kind.
    _columns: dict[int, list[float]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def at(self, threads: int) -> list[float]:
        """Every operator's time on this many threads."""
        if threads not in self._columns:
            self._columns[threads] = [curve_s(curve, threads) for curve in self.curves]
        return self._columns[threads]

    def on(self, cluster: Cluster) -> DeviceTimes:
        kinds = cluster.kinds
        columns = [
            [seconds if isinstance(seconds, float | int) else seconds.get(kind, math.inf) for seconds in self.seconds]
            for kind in kinds
        ]
        kind_of = np.array([kinds.index(device.kind) for device in cluster.devices], np.int64)
        return DeviceTimes(np.array(columns, float).T.copy(), kind_of, cluster.speeds)

    def fastest_s(self) -> list[float]:
        """Every operator's time on its fastest kind."""
        return [seconds if isinstance(seconds, float | int) else min(seconds.values()) for seconds in self.seconds]

    def slowdown(self, running: int, busy_cores: int, cores: int) -> float:
        """The factor on each of `running` operators that hold `busy_cores` between them."""
        if running < 2 or cores < 2:
            return 1.0
        crowding = (1 - 1 / running) / (1 - 1 / cores) * busy_cores / cores
        return 1 + self.interference * min(crowding, 1.0)

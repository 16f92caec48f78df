"""Which devices can still take a unit.

A greedy partitioner can fill the only device that a later unit fits. It is then run again with room kept for the
most awkward units, at the places that a packing found for them: for ever more of them, so that it must succeed.
"""

from collections.abc import Callable

import numpy as np

from opweave.core.arrays import Flags, Floats, Ints
from opweave.planners.placement.instance import Instance

UNPLACED = -1


class DeadEndError(Exception):
    """No device has room for the next unit."""


class Room:
    def __init__(self, instance: Instance, kept: dict[int, int]) -> None:
        self.instance = instance
        self.device_of: Ints = np.full(instance.units, UNPLACED)
        self.kept_on: Ints = np.full(instance.units, UNPLACED)
        self.used_bytes, self.load_s = np.zeros(instance.devices), np.zeros(instance.devices)
        self.free_bytes = instance.memory_bytes.copy()  # Less what is kept.
        for unit, device in kept.items():
            self.kept_on[unit] = device
            self.free_bytes[device] -= instance.unit_bytes[unit]

    def feasible(self, unit: int) -> Flags:
        instance = self.instance
        feasible: Flags = np.isfinite(instance.seconds(unit)) & (self.free_bytes >= instance.unit_bytes[unit])
        if self.kept_on[unit] != UNPLACED:
            feasible[self.kept_on[unit]] = True
        elif not feasible.any():
            raise DeadEndError
        return feasible

    def place(self, unit: int, device: int) -> None:
        size_bytes, times = self.instance.unit_bytes[unit], self.instance.times
        if self.kept_on[unit] != UNPLACED:
            self.free_bytes[self.kept_on[unit]] += size_bytes
        self.device_of[unit] = device
        self.free_bytes[device] -= size_bytes
        self.used_bytes[device] += size_bytes
        self.load_s[device] += self.instance.unit_s[unit, times.kind[device]] / times.speed[device]

    def place_on_least(self, unit: int, score: Callable[[Flags], Floats]) -> None:
        """`score` rates the feasible devices. Ties go to the faster one, then to the first."""
        feasible = self.feasible(unit)
        scores = score(feasible)
        tied = np.flatnonzero(feasible)[scores == scores.min()]
        self.place(unit, tied[0] if len(tied) == 1 else tied[self.instance.seconds(unit)[tied].argmin()])

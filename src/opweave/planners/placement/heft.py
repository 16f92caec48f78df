"""HEFT (Topcuoglu et al., 2002): by falling upward rank, each operator goes where it ends first, gaps included.

Ranks use mean costs. A group's first member places the group. Ties go to the earlier operator and the first device.
O((V + E) D) plus the search for gaps. It never looks ahead, and it does not know that transfers share links.
"""

import math

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.compiled import HotLoop
from opweave.planners.placement.instance import Instance, Tables
from opweave.planners.placement.room import UNPLACED, DeadEndError, Room


def heft(room: Room) -> Ints:
    """Returns its own order of the operators."""
    instance = room.instance
    sequence = np.argsort(-_upward_rank_s(instance), kind="stable")
    steps = (len(sequence) + len(instance.graph.edges.source)) * instance.devices / 3
    devices, start_s, end_s = _LOOP.for_size(steps)(instance.tables, sequence, room.kept_on, room.free_bytes)
    if UNPLACED in devices:
        raise DeadEndError
    room.device_of = np.array(devices, np.int64)
    return np.lexsort((end_s, start_s))


def _upward_rank_s(instance: Instance) -> Floats:
    by_kind, kind, speed = instance.times
    allowed = np.isfinite(by_kind)
    mean_s = np.where(allowed, by_kind, 0) @ np.bincount(kind, 1 / speed) / (allowed @ np.bincount(kind))
    pairs, cluster = max(instance.devices * (instance.devices - 1), 1), instance.cluster
    per_byte = cluster.seconds_per_byte[~np.eye(instance.devices, dtype=bool)]
    # Bytes over the mean rate, as published; the mean time, where some links take none.
    mean_per_byte = pairs / (1 / per_byte).sum() if per_byte.size and per_byte.all() else per_byte.sum() / pairs
    edge_s = instance.tables.outward.size_bytes * mean_per_byte + cluster.latencies_s.sum() / pairs
    return instance.remaining_s(mean_s, edge_s)


def _place(
    tables: Tables, sequence: Ints, kept_on: Ints, free_bytes: Floats
) -> tuple[list[int], list[float], list[float]]:
    edges, (by_kind, kind, speed) = tables.inward, tables.times
    free = [size for size in free_bytes]  # noqa: C416 (Numba has no list(array).)
    device_of = [UNPLACED] * len(kept_on)
    start_s, end_s = [0.0] * len(sequence), [0.0] * len(sequence)
    gap_starts, gap_ends = [[0.0] for _ in free], [[math.inf] for _ in free]
    borders = [[0.0] for _ in free]  # Where an operator ends: one that takes no time fits there too.
    for op in sequence:
        unit, best, best_gap = tables.unit_of[op], UNPLACED, 0
        size, chosen = tables.unit_bytes[unit], device_of[unit]
        end_s[op] = math.inf
        for device in range(max(chosen, 0), len(free) if chosen == UNPLACED else chosen + 1):
            fits = free[device] >= size or device in (kept_on[unit], chosen)
            if not fits or tables.unit_s[unit][kind[device]] == math.inf:
                continue
            ready, seconds = 0.0, by_kind[op][kind[device]] / speed[device]
            for edge in range(edges.first[op], edges.first[op + 1]):
                sender = device_of[tables.unit_of[edges.source[edge]]]
                delay = (
                    tables.latency_s[sender][device] + edges.size_bytes[edge] * tables.seconds_per_byte[sender][device]
                )
                ready = max(ready, end_s[edges.source[edge]] + delay)
            if ready + seconds >= end_s[op]:
                continue
            starts, ends = gap_starts[device], gap_ends[device]
            gap = _first_from(ends, ready + seconds)
            while max(ready, starts[gap]) + seconds > ends[gap]:
                gap += 1
            start = max(ready, starts[gap])
            if seconds == 0 and start > ready:
                start, gap = borders[device][_first_from(borders[device], ready)], UNPLACED
            if start + seconds < end_s[op]:
                best, best_gap, start_s[op], end_s[op] = device, gap, start, start + seconds
        if best == UNPLACED:
            break
        if chosen == UNPLACED:
            device_of[unit] = best
            free[best] -= size
            if kept_on[unit] != UNPLACED:
                free[kept_on[unit]] += size
        if best_gap != UNPLACED:
            _fill(gap_starts[best], gap_ends[best], best_gap, start_s[op], end_s[op])
            borders[best].insert(_first_from(borders[best], end_s[op]), end_s[op])
            if start_s[op] < end_s[op]:
                borders[best].insert(_first_from(borders[best], start_s[op]), start_s[op])
    return device_of, start_s, end_s


def _fill(starts: list[float], ends: list[float], gap: int, start: float, end: float) -> None:
    if starts[gap] < start:
        starts.insert(gap, starts[gap])
        ends.insert(gap, start)
        gap += 1
    starts[gap] = end
    if end >= ends[gap]:
        starts.pop(gap)
        ends.pop(gap)


def _first_from(rising: list[float], value: float) -> int:
    """`bisect_left`, which Numba lacks."""
    low, high = 0, len(rising)
    while low < high:
        middle = (low + high) // 2
        if rising[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


_LOOP = HotLoop(_place, _fill, _first_from)

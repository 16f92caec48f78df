"""The paper's two partitioners that weigh traffic against load. Each is O((V + E) D).

Both multiply their factors, so a device that holds all of a unit's neighbours nearly always wins: they tend to
leave devices unused.
"""

from functools import partial

import numpy as np

from opweave.core.arrays import Flags, Floats, Ints, grouped
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.room import UNPLACED, Room

_NEXT_TO_NOTHING = 1e-6


def mite(room: Room) -> None:
    """Groups, then lone operators, go where memory * importance * traffic * execution time is least."""
    instance, scores = room.instance, _Scores(room)
    mean_rank_s = instance.by_unit(instance.total_rank_s) / np.bincount(instance.unit_of)
    criticality = mean_rank_s / (instance.total_rank_s.max() or 1.0)

    def score(unit: int, feasible: Flags) -> Floats:
        seconds = instance.seconds(unit)[feasible]
        pace = 1 / seconds if seconds.all() else instance.times.speed[feasible]
        importance = np.maximum(1 - criticality[unit] * pace / pace.max(), _NEXT_TO_NOTHING)
        product: Floats = scores.memory()[feasible] * importance * scores.traffic_and_time(unit, feasible)
        return product

    grouped_ops = np.array([bool(op.colocate) for op in instance.graph.ops])
    for unit in instance.units_in(np.argsort(~grouped_ops, kind="stable")):
        room.place_on_least(unit, partial(score, unit))


def depth_first(room: Room) -> None:
    """Depth first from the sources, by falling total rank, each unit goes where traffic * execution time is least."""
    scores = _Scores(room)
    for unit in room.instance.units_in(_depth_first_order(room.instance)):
        room.place_on_least(unit, partial(scores.traffic_and_time, unit))


def _depth_first_order(instance: Instance) -> Ints:
    graph, rank_s = instance.graph, instance.total_rank_s.tolist()

    def highest_last(ops: list[int]) -> list[int]:
        return sorted(ops, key=lambda op: (rank_s[op], -op))

    stack = highest_last([op for op, predecessors in enumerate(graph.predecessors) if not predecessors])
    visited: dict[int, None] = {}
    while stack:
        if (op := stack.pop()) not in visited:
            visited[op] = None
            stack += highest_last(graph.successors[op])
    return np.array(list(visited), np.int64)


class _Scores:
    def __init__(self, room: Room) -> None:
        self._room, instance = room, room.instance
        edges = instance.graph.edges
        _, once = np.unique(edges.tensor * instance.units + instance.unit_of[edges.target], return_index=True)
        senders, receivers = instance.unit_of[edges.source[once]], instance.unit_of[edges.target[once]]
        self._first, order = grouped(np.concatenate([senders, receivers]), instance.units)
        self._neighbour = np.concatenate([receivers, senders])[order]
        self._size_bytes = np.tile(edges.size_bytes[once], 2)[order]

    def traffic_and_time(self, unit: int, feasible: Flags) -> Floats:
        room, cluster = self._room, self._room.instance.cluster
        span = slice(self._first[unit], self._first[unit + 1])
        devices = room.device_of[self._neighbour[span]]
        placed = devices != UNPLACED
        devices = devices[placed]
        traffic_s = self._size_bytes[span][placed] @ cluster.seconds_per_byte[devices]
        traffic_s += cluster.latencies_s[devices].sum(axis=0)
        return _relative(traffic_s[feasible]) * _relative((room.load_s + room.instance.seconds(unit))[feasible])

    def memory(self) -> Floats:
        used: Floats = self._room.used_bytes / np.maximum(self._room.instance.memory_bytes, 1)
        used[used == 0] = used[used > 0].min(initial=1.0) / 10
        return used


def _relative(values: Floats) -> Floats:
    most = values.max()
    return np.where(values > 0, values / most, _NEXT_TO_NOTHING) if most else np.ones(len(values))

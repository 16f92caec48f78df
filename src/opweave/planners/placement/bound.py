"""A time that no placement can beat: the largest of three bounds, none of which counts shared links."""

import math
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.compiled import HotLoop
from opweave.planners.placement.instance import Instance, Tables

_REWEIGHTINGS = 60


class Bound(NamedTuple):
    seconds: float
    reason: str


def lower_bound(instance: Instance) -> Bound:
    by_kind, kind, speed = instance.times
    top_speed = np.zeros(by_kind.shape[1])
    np.maximum.at(top_speed, kind, speed)
    alone_s = (instance.unit_s / top_speed).min(axis=1)
    steps = (len(by_kind) + len(instance.graph.edges.source)) * instance.devices / 4
    cluster, others = instance.cluster, ~np.eye(instance.devices, dtype=bool)
    best_links = (
        table.min(axis=0, where=others, initial=1e30) for table in (cluster.seconds_per_byte, cluster.latencies_s)
    )
    bounds = [
        Bound(float(_PATH.for_size(steps)(instance.tables, *best_links)), "the longest chain of operators"),
        Bound(_work_s(instance), "all the work, spread perfectly"),
        Bound(float(alone_s.max()), f"{instance.describe(int(alone_s.argmax()))} on its fastest device"),
    ]
    return max(bounds, key=lambda bound: bound.seconds)


def _work_s(instance: Instance) -> float:
    """The busiest kind takes at least any weighted mean of the kinds' times, and so at least each unit's least share.

    Any weights give a bound. Shifting them toward the kinds that are then overloaded tightens it.
    """
    capacity = np.bincount(instance.times.kind, instance.times.speed)
    seconds, weights, best = instance.unit_s / capacity, capacity / capacity.sum(), 0.0
    units = np.arange(len(seconds))
    for turn in range(1, 2 if len(capacity) == 1 else _REWEIGHTINGS):
        cheapest = (seconds * weights).argmin(axis=1)
        load_s = np.bincount(cheapest, seconds[units, cheapest], len(capacity))
        best = max(best, float(load_s @ weights))
        weights = weights * np.exp(load_s / (load_s.max() or 1.0) * 2 / turn)
        weights /= weights.sum()
    return best


def _path_s(tables: Tables, per_byte: Floats, latency_s: Floats) -> float:
    """The earliest that each operator could end on each device, were there no other work and only the best links."""
    edges, (by_kind, kind, speed) = tables.inward, tables.times
    devices = len(kind)
    unread = [0] * len(by_kind)
    for source in edges.source:
        unread[source] += 1
    nothing = [0.0] * 0
    ends, soonest = [nothing for _ in unread], [0.0] * len(unread)
    for op in range(len(unread)):
        unit, own = tables.unit_of[op], [0.0] * devices
        for edge in range(edges.first[op], edges.first[op + 1]):
            source = edges.source[edge]
            theirs, apart = ends[source], tables.unit_of[source] != unit
            for device in range(devices):
                arrival = theirs[device]
                if apart:
                    arrival = min(
                        arrival, soonest[source] + latency_s[device] + edges.size_bytes[edge] * per_byte[device]
                    )
                own[device] = max(own[device], arrival)
            unread[source] -= 1
            if unread[source] == 0:
                ends[source] = nothing
        soonest[op] = math.inf
        for device in range(devices):
            own[device] += by_kind[op][kind[device]] / speed[device]
            if tables.unit_s[unit][kind[device]] == math.inf or tables.unit_bytes[unit] > tables.memory_bytes[device]:
                own[device] = math.inf
            soonest[op] = min(soonest[op], own[device])
        if unread[op]:
            ends[op] = own
    return max(soonest)


_PATH = HotLoop(_path_s)

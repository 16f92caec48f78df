"""The placement that the search is working on, and its quick estimate. These are hot loops that allocate nothing.

The estimate takes operators in the draft's order, and puts each in the earliest of its device's recent gaps.
Without contention the simulator gives the same times or better.
"""

from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.planners.placement.instance import Instance, Tables

_GAPS = 16  # A power of two.
_NO_OP = -1
_MEAN_END_WEIGHT = 0.3  # Most moves leave the makespan as it is, so ending early on average counts too.


class Times(NamedTuple):
    start_s: Floats
    end_s: Floats
    follows: Ints  # The operator before it on its device.

    @classmethod
    def of(cls, count: int) -> "Times":
        return cls(np.zeros(count), np.zeros(count), np.zeros(count, np.int64))


class PlacementDraft(NamedTuple):
    device: Ints  # By operator, as are the next two.
    seconds: Floats
    position: Ints
    order: Ints
    edge_s: Floats  # Goes with `tables.inward`.
    inward_edge: Ints  # Of each outward edge.
    free_bytes: Floats
    gaps: Times  # By device and slot; each device's slots are a ring.
    gap_count: Ints
    idle_from_s: Floats
    last_op: Ints

    @classmethod
    def of(cls, instance: Instance, tables: Tables, device: Ints, order: Ints) -> "PlacementDraft":
        edges, devices = tables.inward, instance.devices
        pairs = device[edges.source], device[edges.target]
        unit_device = device[tables.members[tables.first_member[:-1]]]
        return cls(
            device.copy(),
            tables.times.placed(device),
            np.argsort(order),
            order.copy(),
            tables.latency_s[pairs] + edges.size_bytes * tables.seconds_per_byte[pairs],
            instance.inward_edge,
            tables.memory_bytes - np.bincount(unit_device, tables.unit_bytes, devices),
            Times.of(devices * _GAPS),
            np.zeros(devices, np.int64),
            np.zeros(devices),
            np.zeros(devices, np.int64),
        )


def estimate(tables: Tables, draft: PlacementDraft, times: Times) -> tuple[float, float]:
    """Fills in `times`. Returns the makespan, and the cost that the search lowers."""
    first = tables.inward.first
    source = tables.inward.source
    gaps = draft.gaps
    for device in range(len(draft.last_op)):
        draft.gap_count[device] = 0
        draft.idle_from_s[device] = 0.0
        draft.last_op[device] = _NO_OP
    makespan = total = 0.0
    for op in draft.order:
        start = 0.0
        for edge in range(first[op], first[op + 1]):
            start = max(start, times.end_s[source[edge]] + draft.edge_s[edge])
        device, seconds = draft.device[op], draft.seconds[op]
        idle_from = draft.idle_from_s[device]
        count = draft.gap_count[device]
        chosen = -1
        if start < idle_from:
            for gap in range(count - 1, max(count - _GAPS, 0) - 1, -1):
                slot = device * _GAPS + (gap & (_GAPS - 1))
                if gaps.end_s[slot] < start + seconds:
                    break
                if gaps.start_s[slot] + seconds <= gaps.end_s[slot]:
                    chosen = slot
        if chosen >= 0:
            start, times.follows[op] = max(start, gaps.start_s[chosen]), gaps.follows[chosen]
            if start - gaps.start_s[chosen] > gaps.end_s[chosen] - start - seconds:  # Only the larger part is kept.
                gaps.end_s[chosen] = start
            else:
                gaps.start_s[chosen], gaps.follows[chosen] = start + seconds, op
        else:
            if start > idle_from:
                slot = device * _GAPS + (count & (_GAPS - 1))
                gaps.start_s[slot] = idle_from
                gaps.end_s[slot] = start
                gaps.follows[slot] = draft.last_op[device]
                draft.gap_count[device] = count + 1
            start, times.follows[op] = max(start, idle_from), draft.last_op[device]
            draft.idle_from_s[device], draft.last_op[device] = start + seconds, op
            makespan = max(makespan, start + seconds)
        times.start_s[op], times.end_s[op] = start, start + seconds
        total += start + seconds
    return makespan, makespan + _MEAN_END_WEIGHT * total / len(draft.order)


def move_unit(tables: Tables, draft: PlacementDraft, unit: int, device: int) -> None:
    inward, outward = tables.inward, tables.outward
    members = range(tables.first_member[unit], tables.first_member[unit + 1])
    draft.free_bytes[draft.device[tables.members[members.start]]] += tables.unit_bytes[unit]
    draft.free_bytes[device] -= tables.unit_bytes[unit]
    for member in members:
        draft.device[tables.members[member]] = device
    for member in members:
        op = tables.members[member]
        draft.seconds[op] = tables.times.by_kind[op, tables.times.kind[device]] / tables.times.speed[device]
        for edge in range(inward.first[op], inward.first[op + 1]):
            pair = draft.device[inward.source[edge]], device
            draft.edge_s[edge] = tables.latency_s[pair] + inward.size_bytes[edge] * tables.seconds_per_byte[pair]
        for edge in range(outward.first[op], outward.first[op + 1]):
            pair = device, draft.device[outward.source[edge]]
            sending_s = outward.size_bytes[edge] * tables.seconds_per_byte[pair]
            draft.edge_s[draft.inward_edge[edge]] = tables.latency_s[pair] + sending_s


def move_in_order(draft: PlacementDraft, op: int, to: int) -> None:
    position = draft.position[op]
    step = 1 if to > position else -1
    while position != to:
        draft.order[position] = draft.order[position + step]
        draft.position[draft.order[position]] = position
        position += step
    draft.order[to], draft.position[op] = op, to


def trace_critical_path(tables: Tables, draft: PlacementDraft, times: Times, path: Ints) -> int:
    """From the last operator back through whatever each waited for. Returns the path's length."""
    edges = tables.inward
    op = 0
    length = 0
    for other in range(len(path)):
        if times.end_s[other] > times.end_s[op]:
            op = other
    while op != _NO_OP and length < len(path):
        path[length], awaited = op, times.follows[op]
        for edge in range(edges.first[op], edges.first[op + 1]):
            if times.end_s[edges.source[edge]] + draft.edge_s[edge] >= times.start_s[op]:
                awaited = edges.source[edge]
        op, length = awaited, length + 1
    return length


def find_tails(tables: Tables, draft: PlacementDraft, by_time: Ints, tail_s: Floats) -> None:
    """The longest path that starts with each operator, through edges and turns on a device."""
    edges, next_tail_s = tables.outward, draft.idle_from_s
    for device in range(len(next_tail_s)):
        next_tail_s[device] = 0.0
    for position in range(len(by_time) - 1, -1, -1):
        op = by_time[position]
        rest = next_tail_s[draft.device[op]]
        for edge in range(edges.first[op], edges.first[op + 1]):
            rest = max(rest, draft.edge_s[draft.inward_edge[edge]] + tail_s[edges.source[edge]])
        tail_s[op] = next_tail_s[draft.device[op]] = rest + draft.seconds[op]

"""A graph and a cluster, in the terms that placement needs. A unit is a colocation group or a lone operator."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Edges, Flags, Floats, Ints, grouped
from opweave.core.cluster import Cluster
from opweave.core.compiled import HotLoop
from opweave.core.costs import Costs, DeviceTimes
from opweave.core.graph import Graph


class Tables(NamedTuple):
    """An instance as arrays, for the hot loops."""

    inward: Edges
    outward: Edges
    times: DeviceTimes
    seconds_per_byte: Floats
    latency_s: Floats
    unit_of: Ints
    first_member: Ints  # The operators of unit u are members[first_member[u]:first_member[u + 1]].
    members: Ints
    unit_s: Floats  # By unit and kind, at speed 1.
    unit_bytes: Floats
    memory_bytes: Floats


class Instance:
    def __init__(self, graph: Graph, costs: Costs, cluster: Cluster) -> None:
        self.graph, self.costs, self.cluster = graph, costs, cluster
        self.times = costs.on(cluster)
        numbers: dict[str | int, int] = {}
        self.unit_of: Ints = np.array(
            [numbers.setdefault(op.colocate or number, len(numbers)) for number, op in enumerate(graph.ops)], np.int64
        )
        self.units, self.devices = len(numbers), len(cluster.devices)
        self.unit_s = np.column_stack([self.by_unit(column) for column in self.times.by_kind.T])
        self.unit_bytes = self.by_unit(np.array([op.memory_bytes for op in graph.ops], float))
        self.memory_bytes = np.array([device.memory_bytes for device in cluster.devices], float)
        self._first_member, self._members = grouped(self.unit_of, self.units)

    def by_unit(self, by_op: Floats) -> Floats:
        return np.bincount(self.unit_of, by_op, self.units).astype(float)

    def members(self, unit: int) -> Ints:
        return self._members[self._first_member[unit] : self._first_member[unit + 1]]

    def units_in(self, ops: Ints) -> list[int]:
        """Their units, each where it first appears."""
        return list(dict.fromkeys(self.unit_of[ops].tolist()))

    def seconds(self, unit: int) -> Floats:
        """By device; infinite where its kind is forbidden."""
        seconds: Floats = self.unit_s[unit][self.times.kind] / self.times.speed
        return seconds

    def suits(self, unit: int) -> Flags:
        """The devices that could take the unit if they were empty."""
        suits: Flags = np.isfinite(self.seconds(unit)) & (self.memory_bytes >= self.unit_bytes[unit])
        return suits

    def describe(self, unit: int) -> str:
        first, count = self.graph.ops[self.members(unit)[0]], len(self.members(unit))
        return f"the group {first.colocate!r} ({count} operators)" if first.colocate else f"the operator {first.name!r}"

    @cached_property
    def tables(self) -> Tables:
        edges, cluster = self.graph.edges, self.cluster
        return Tables(
            edges,
            edges.reversed(),
            self.times,
            cluster.seconds_per_byte,
            cluster.latencies_s,
            self.unit_of,
            self._first_member,
            self._members,
            self.unit_s,
            self.unit_bytes,
            self.memory_bytes,
        )

    @cached_property
    def inward_edge(self) -> Ints:
        """Where each outward edge is among the inward ones."""
        return np.argsort(self.graph.edges.source, kind="stable")

    @cached_property
    def work_s(self) -> Floats:
        """By operator, on its fastest kind."""
        work_s: Floats = self.times.by_kind.min(axis=1)
        return work_s

    @cached_property
    def total_rank_s(self) -> Floats:
        """The work on the heaviest path through each operator."""
        free = np.zeros(len(self.graph.edges.source))
        before = _PATHS.for_size(len(free) / 4)(self.graph.edges, self.work_s, free, False)
        rank_s: Floats = self.remaining_s(self.work_s, free) + np.array(before) - self.work_s
        return rank_s

    def remaining_s(self, op_s: Floats, edge_s: Floats) -> Floats:
        """The longest path that starts with each operator. `edge_s` goes with `tables.outward`."""
        return np.array(_PATHS.for_size(len(edge_s) / 4)(self.tables.outward, op_s, edge_s, True), float)


def _longest_paths(edges: Edges, op_s: Floats, edge_s: Floats, backward: bool) -> list[float]:
    count = len(op_s)
    longest = [0.0] * count
    for step in range(count):
        op, others = count - 1 - step if backward else step, 0.0
        for edge in range(edges.first[op], edges.first[op + 1]):
            others = max(others, longest[edges.source[edge]] + edge_s[edge])
        longest[op] = others + op_s[op]
    return longest


_PATHS = HotLoop(_longest_paths)

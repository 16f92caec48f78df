"""A plan across ranks as tasks: one for each action, and one on a link for each transfer. Links carry one at a time."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from opweave.core.cluster import Cluster, Link
from opweave.core.graph import Graph
from opweave.core.picture import Picture, op_of_task
from opweave.core.plan import Plan
from opweave.core.rank_check import in_running_order
from opweave.core.rank_plan import Kind, RankPlan
from opweave.simulator.devices import run_in_order


class TaskRow(NamedTuple):
    name: str
    lane: int  # A rank; or, numbered on from those, a link.
    ops: Sequence[int]
    extra_s: float  # Beyond its operators.
    after: tuple[int, ...] = ()  # Rows. Each also follows the row before it in its lane.


def rows_of(plan: RankPlan, wire: Link, host: Link) -> list[TaskRow]:
    """In an order in which they can run. `host` is what a transfer takes from the computing of a rank that gets it."""
    rows: list[TaskRow] = []
    links: dict[Hashable, int] = {}
    starts: dict[Hashable, list[int]] = defaultdict(list)  # By transfer: the rows of the ranks that have started it.
    carried: list[dict[Hashable, int]] = [{} for _ in plan.actions]  # By rank and transfer: its row on the link.
    awaited: list[list[int]] = [[] for _ in plan.actions]

    def add(rank: int, name: str, seconds: float, ops: Sequence[int] = ()) -> int:
        rows.append(TaskRow(name, rank, ops, seconds, tuple(awaited[rank])))
        awaited[rank].clear()
        return len(rows) - 1

    for rank, action in in_running_order(plan):
        if action.kind is Kind.RUN:
            add(rank, action.name, action.seconds, action.ops)
        elif action.kind is Kind.WAIT:
            awaited[rank].append(carried[rank].pop(action.transfer))
        else:
            members = plan.members_of(action)
            starts[action.transfer].append(add(rank, "pack", action.seconds))
            if len(starts[action.transfer]) == len(members):
                lane = links.setdefault(action.ranks, len(plan.actions) + len(links))
                for member in members:
                    carried[member][action.transfer] = len(rows)
                after = tuple(starts.pop(action.transfer))
                rows.append(TaskRow(action.name, lane, (), wire.transfer_s(action.size_bytes), after))
            if action.kind is not Kind.SEND:
                add(rank, "receive", host.transfer_s(action.size_bytes))
    return rows


def simulate_rows(rows: Sequence[TaskRow], op_seconds: Sequence[float], lanes: Sequence[str] = ()) -> Picture:
    graph = Graph(tuple(op_of_task(row.name, row.after) for row in rows))
    seconds = np.array([row.extra_s + sum([op_seconds[op] for op in row.ops]) for row in rows])
    devices = np.array([row.lane for row in rows], np.int64)
    plan, cluster = Plan.on_devices(np.arange(len(rows)), devices, "ranks"), Cluster.uniform(int(devices.max()) + 1)
    return Picture(graph, run_in_order(graph, seconds, plan, cluster, may_compile=False), lanes)


def period_s(rows: Sequence[TaskRow], op_seconds: Sequence[float], marks: Sequence[int]) -> float:
    """`marks` are the same row of each of several calls in a row."""
    end_s = simulate_rows(rows, op_seconds).timeline.end_s
    return end_s[marks[-1]] - end_s[marks[-2]]

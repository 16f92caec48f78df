"""Lowers a plan to the stages and queues that scheduler.h runs."""

from itertools import groupby

from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Lane, Topology

_WHOLE, _SINGLE, _TEAM = range(3)


def encode_stages(graph: Graph, plan: Plan, topology: Topology, ops: range) -> tuple[list[int], list[Lane]]:
    """Describe the part of the plan that covers `ops`. Also returns the lanes, in the order of their numbers."""
    cores = len(topology.cores)
    order = [op for op in plan.order if op in ops]
    lanes = sorted({plan.lanes[op] for op in order})
    # An operator on every core is a barrier, unless spare hyper-threads work beside it.
    barrier = topology.whole if all(lane[-1] < cores for lane in lanes) else None
    kinds = {
        lane: _WHOLE if lane == barrier else _SINGLE if len(lane) == 1 and lane[0] < cores else _TEAM for lane in lanes
    }
    numbers = {lane: number for number, lane in enumerate(lanes)}
    successors: dict[int, list[int]] = {op: [] for op in ops}
    holds: dict[int, list[int]] = {}
    for earlier, later in plan.holds:
        holds.setdefault(later, []).append(earlier)
    stages: list[list[int]] = []
    for whole, members in groupby(order, key=lambda op: plan.lanes[op] == barrier):
        stage = list(members)
        queues: dict[Lane, list[int]] = {}
        for op in stage:
            queues.setdefault(plan.lanes[op], []).append(op - ops.start)
        if not whole:
            _add_edges(graph, plan, holds, stage, successors)
        stages.append([len(queues)])
        for lane in sorted(queues, key=lambda lane: (kinds[lane], lane)):
            stages[-1] += (numbers[lane], len(queues[lane]), *queues[lane])
    words = [cores, len(ops), len(lanes)]
    for lane in lanes:
        cpus = topology.cpus(lane)
        words += (kinds[lane], len(lane), *lane, len(cpus), *cpus)
    for op in ops:
        words += (
            int(graph.ops[op].phase == "update"),
            len(successors[op]),
            *[other - ops.start for other in successors[op]],
        )
    words.append(len(stages))
    for stage_words in stages:
        words += stage_words
    return words, lanes


def _add_edges(
    graph: Graph, plan: Plan, holds: dict[int, list[int]], stage: list[int], successors: dict[int, list[int]]
) -> None:
    """Within a stage an operator waits for its predecessors, and for other lanes to leave its cores."""
    members = set(stage)
    latest: dict[int, int] = {}
    for op in stage:
        lane = plan.lanes[op]
        waits = members.intersection((*graph.predecessors[op], *holds.get(op, ())))
        waits.update(latest[core] for core in lane if core in latest and plan.lanes[latest[core]] != lane)
        for other in waits:
            successors[other].append(op)
        latest.update(dict.fromkeys(lane, op))

"""Lowers a plan to the stages and queues that scheduler.h runs."""

from itertools import groupby, pairwise

from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Lane, Topology

_WHOLE, _SINGLE, _TEAM = range(3)
_LONGEST_RUN_S = 2e-5  # By estimate. Other lanes learn of its results only when all of it has ended.


def encode_stages(graph: Graph, plan: Plan, topology: Topology, ops: range) -> tuple[list[int], list[Lane]]:
    """Describe the part of the plan that covers `ops`. Also returns the lanes, in the order of their numbers."""
    cores = len(topology.cores)
    order = [op for op in plan.order if op in ops]
    lanes, barrier = sorted({plan.lanes[op] for op in order}), plan.barrier_in(topology)
    kinds = {
        lane: _WHOLE if lane == barrier else _SINGLE if len(lane) == 1 and lane[0] < cores else _TEAM for lane in lanes
    }
    numbers = {lane: number for number, lane in enumerate(lanes)}
    successors: dict[int, list[int]] = {op: [] for op in ops}
    holds: dict[int, list[int]] = {}
    for earlier, later in plan.holds:
        holds.setdefault(later, []).append(earlier)
    stages: list[list[int]] = []
    following: dict[int, int] = {}
    for whole, members in groupby(order, key=lambda op: plan.lanes[op] == barrier):
        stage = list(members)
        runs = [[op] for op in stage]
        if not whole:
            waits = _waits_in(graph, plan, holds, stage)
            runs = _runs_of(graph, plan, waits)
            leaders = {op: run[0] for run in runs for op in run}
            for run in runs:
                following.update(pairwise(op - ops.start for op in run))
                for other in {leaders[other] for op in run for other in waits[op]} - {run[0]}:
                    successors[other].append(run[0])
        queues: dict[Lane, list[int]] = {}
        for run in runs:
            queues.setdefault(plan.lanes[run[0]], []).append(run[0] - ops.start)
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
            following.get(op - ops.start, -1),
            len(successors[op]),
            *[other - ops.start for other in successors[op]],
        )
    words.append(len(stages))
    for stage_words in stages:
        words += stage_words
    return words, lanes


def _waits_in(graph: Graph, plan: Plan, holds: dict[int, list[int]], stage: list[int]) -> dict[int, set[int]]:
    """Within a stage an operator waits for its predecessors, and for other lanes to leave its cores."""
    members, waits = set(stage), {}
    latest: dict[int, int] = {}
    for op in stage:
        lane = plan.lanes[op]
        waits[op] = members.intersection((*graph.predecessors[op], *holds.get(op, ())))
        waits[op].update(latest[core] for core in lane if core in latest and plan.lanes[latest[core]] != lane)
        latest.update(dict.fromkeys(lane, op))
    return waits


def _runs_of(graph: Graph, plan: Plan, waits: dict[int, set[int]]) -> list[list[int]]:
    """A small operator joins the run before it on its lane, unless it waits for another lane.

    So a run waits only for operators that come before its first, and runs cannot deadlock.
    """
    runs: list[list[int]] = []
    latest: dict[Lane, tuple[list[int], float]] = {}
    for op, others in waits.items():
        lane, own_s = plan.lanes[op], graph.ops[op].estimate_s
        run, run_s = latest.get(lane, ([], _LONGEST_RUN_S))
        if run_s + own_s >= _LONGEST_RUN_S or any(plan.lanes[other] != lane for other in others):
            run, run_s = [], 0.0
            runs.append(run)
        run.append(op)
        latest[lane] = run, run_s + own_s
    return runs

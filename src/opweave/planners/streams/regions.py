"""Multi-region joint scheduling (after Oh et al., 2022): weight gradients and updates go beside what they suit best.

    main   F F F | F F | I I I | I I | I I I
    side                   W U   W W U   W U

The main stream is cut into regions of similar kernels. Pairs of a weight gradient and a region are taken by falling
speed-up, as dependencies allow, until the region's side stream is full; ties go to the earlier region. What is left
runs as soon as it can. If the graph goes on into the next forward pass, that has regions like any other.
Over the memory limit, the first j backward regions run their weight gradients at once on main, with j growing.
O(R W log(R W)) for each j. Greedy, and blind to how kernels within a region differ.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.core.graph import Graph
from opweave.core.ordering import topological_order
from opweave.core.plan import Plan
from opweave.core.streams import MAIN, SIDE
from opweave.planners.streams.lowering import lower, peak_bytes

MEMORY_FACTOR = 1.1
_CHUNKS, _REGIONS = 48, 12
_ON_MAIN = ("forward", "input_grad")

Region = tuple[int, ...]


@dataclass(frozen=True)
class StreamProblem:
    graph: Graph
    seconds: Sequence[float]
    speedup: Callable[[int, Region], float]  # Of running that operator beside the region, over one after the other.
    memory_limit_bytes: float = math.inf


def plan_one_stream(graph: Graph) -> Plan:
    return Plan(tuple(range(len(graph.ops))), ((MAIN,),) * len(graph.ops), "serial")


def plan_multi_stream(problem: StreamProblem) -> Plan:
    graph = problem.graph
    regions = cut_regions(graph, problem.seconds)
    if not regions:
        return plan_one_stream(graph)
    backward = [number for number, region in enumerate(regions) if graph.ops[region[0]].phase == "input_grad"]
    for at_once in (-1, *backward):
        plan = _ordered(graph, regions, *_assigned(problem, regions, at_once))
        if peak_bytes(graph, lower(graph, plan)) <= problem.memory_limit_bytes:
            return plan
    return plan_one_stream(graph)


def cut_regions(graph: Graph, seconds: Sequence[float]) -> list[Region]:
    """Chunks of equal time, of which the neighbours most alike in their kernels' length are merged."""
    main = [number for number, op in enumerate(graph.ops) if op.phase in _ON_MAIN]
    chunk_s = sum(seconds[op] for op in main) / _CHUNKS
    filled_s = math.inf
    regions: list[Region] = []
    for op in main:
        if filled_s > chunk_s or graph.ops[op].phase != graph.ops[regions[-1][0]].phase:
            regions.append(())
            filled_s = 0.0
        regions[-1] += (op,)
        filled_s += seconds[op]
    while len(regions) > _REGIONS:
        totals_s = np.array([sum(seconds[op] for op in region) for region in regions]) + 1e-12
        unlike = np.abs(np.diff(np.log(totals_s / list(map(len, regions))))) + 0.2
        phases = np.array([graph.ops[region[0]].phase for region in regions])
        first = int(np.where(phases[1:] == phases[:-1], unlike * (totals_s[1:] + totals_s[:-1]), np.inf).argmin())
        regions[first : first + 2] = [regions[first] + regions[first + 1]]
    return regions


def _assigned(problem: StreamProblem, regions: list[Region], at_once: int) -> tuple[list[int], list[int]]:
    """Each operator's stream and region. Weight gradients that are ready by region `at_once` stay on main."""
    graph, count = problem.graph, len(problem.graph.ops)
    own = {op: number for number, region in enumerate(regions) for op in region}
    earliest = [own.get(op, 0) for op in range(count)]
    latest = [own.get(op, len(regions) - 1) for op in range(count)]
    side = [op for op in range(count) if op not in own]
    for op in side:
        earliest[op] = max([earliest[earlier] for earlier in graph.predecessors[op]], default=0)
    streams = [
        MAIN if op in own or (graph.ops[op].phase == "weight_grad" and earliest[op] <= at_once) else SIDE
        for op in range(count)
    ]
    seconds, leaders = list(problem.seconds), []
    for op in reversed(side):  # What follows another operator on the side, such as its update, goes along with that.
        latest[op] = min([latest[op], *(latest[later] for later in graph.successors[op])])
        if followed := [earlier for earlier in graph.predecessors[op] if streams[earlier] == SIDE]:
            seconds[max(followed)] += seconds[op]
        elif streams[op] == SIDE:
            leaders.append(op)
    pairs = [
        (-problem.speedup(op, regions[region]), region, op)
        for op in leaders
        for region in range(earliest[op], latest[op] + 1)
    ]
    room_s = [sum(problem.seconds[op] for op in region) for region in regions]
    placed: dict[int, int] = {}
    for loss, region, op in sorted(pairs):
        if op not in placed and loss < -1 and room_s[region] > 0:
            placed[op] = region
            room_s[region] -= seconds[op]
    return streams, [placed.get(op, earliest[op]) for op in range(count)]


def _ordered(graph: Graph, regions: list[Region], streams: list[int], region_of: list[int]) -> Plan:
    """Region by region. Within one, whatever else is ready is issued before the region's own next operator."""
    priorities = [2 * region for region in region_of]
    for region in regions:
        for op in region:
            priorities[op] += 1
    order = topological_order(graph.predecessors, priorities)
    holds = _holds(order, regions, streams, region_of)
    return Plan(tuple(order), tuple((stream,) for stream in streams), "multi-stream", tuple(holds))


def _holds(order: list[int], regions: list[Region], streams: list[int], region_of: list[int]) -> list[tuple[int, int]]:
    """A postponed operator is held until its region begins. Main lets the side lag by one region, to free memory."""
    holds = []
    last_on_side: dict[int, int] = {}  # By the region in which it was issued.
    current = 0
    for place, op in enumerate(order):
        if region_of[op] > current:
            current = region_of[op]
            if current - 2 in last_on_side:
                holds.append((last_on_side[current - 2], regions[current][0]))
            before_main = order[place : order.index(regions[current][0], place)]
            postponed = [early for early in before_main if streams[early] == SIDE]
            if postponed:
                holds.append((regions[current - 1][-1], postponed[0]))
        if streams[op] == SIDE:
            last_on_side[current] = op
    return holds

"""The one simulator: discrete events over a plan.

An operator starts when its predecessors, and the operators before it on its cores, have ended.
Operators that run together slow each other by one common factor, so events are ordered on a clock
of undisturbed work, and real time advances by that factor. O(E + V log V).
"""

from heapq import heappop, heappush

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.core.topology import Lane, Topology


def simulate(graph: Graph, costs: Costs, plan: Plan, topology: Topology) -> Timeline:
    count, lanes, cores = len(graph.ops), plan.lanes, len(topology.cores)
    waiting = [len(predecessors) for predecessors in graph.predecessors]
    next_on_cores = _next_on_cores(plan)
    for earlier, later in plan.holds:
        next_on_cores[earlier].append(later)
    for followers in next_on_cores:
        for follower in followers:
            waiting[follower] += 1
    seconds = {lane: (costs.at(len(lane)), topology.speed(lane)) for lane in set(lanes)}
    start_s, end_s, earliest = [0.0] * count, [0.0] * count, [0.0] * count
    events = [(0.0, True, op) for op in range(count) if not waiting[op]]
    clock = now_s = 0.0
    running = busy_cores = 0
    while events:
        at, starts, op = heappop(events)
        now_s += (at - clock) * costs.slowdown(running, busy_cores, cores)
        clock, lane = at, lanes[op]
        if starts:
            start_s[op] = now_s
            running, busy_cores = running + 1, busy_cores + len(lane)
            column, speed = seconds[lane]
            heappush(events, (at + column[op] / speed, False, op))
            continue
        end_s[op] = now_s
        running, busy_cores = running - 1, busy_cores - len(lane)
        for followers, delay_s in ((graph.successors[op], costs.handoff_s), (next_on_cores[op], costs.switch_s)):
            for follower in followers:
                ready = at if lanes[follower] == lane else at + delay_s
                if ready > earliest[follower]:
                    earliest[follower] = ready
                waiting[follower] -= 1
                if not waiting[follower]:
                    heappush(events, (earliest[follower], True, follower))
    return Timeline(start_s, end_s, lanes)


def _next_on_cores(plan: Plan) -> list[list[int]]:
    followers: list[list[int]] = [[] for _ in plan.lanes]
    latest: dict[Lane, int] = {}
    owner: dict[int, Lane] = {}
    intact: set[Lane] = set()  # Lanes whose cores nobody else has used since their latest operator.
    for op in plan.order:
        lane = plan.lanes[op]
        if lane in intact:
            followers[latest[lane]].append(op)
        else:
            for other in {owner[core] for core in lane if core in owner}:
                followers[latest[other]].append(op)
                intact.discard(other)
            owner.update(dict.fromkeys(lane, lane))
            intact.add(lane)
        latest[lane] = op
    return followers


def peak_bytes(graph: Graph, timeline: Timeline) -> int:
    changes = []
    for buffer in graph.buffers:
        changes.append((timeline.start_s[buffer.producer], buffer.size_bytes))
        if not buffer.kept:
            changes.append((max(timeline.end_s[op] for op in (buffer.producer, *buffer.users)), -buffer.size_bytes))
    peak = live = graph.resident_bytes
    for _, change in sorted(changes):
        live += change
        peak = max(peak, live)
    return peak

"""A plan on the cores of one machine.

Operators that run together slow each other by one common factor. So events are ordered on a clock of undisturbed
work, which is then stretched by that factor.
"""

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.core.topology import Lane, Topology
from opweave.simulator.events import run_tasks
from opweave.simulator.tasks import Tasks


def run_on_cores(graph: Graph, costs: Costs, plan: Plan, topology: Topology) -> Timeline:
    numbers = {lane: number for number, lane in enumerate(set(plan.lanes))}
    lane_of = np.array([numbers[lane] for lane in plan.lanes], np.int64)
    columns = {lane: (costs.at(len(lane)), topology.speed(lane)) for lane in numbers}
    seconds = np.array([columns[lane][0][op] / columns[lane][1] for op, lane in enumerate(plan.lanes)], float)
    earlier, later = np.array([*_turns(plan), *plan.holds], np.int64).reshape(-1, 2).T
    source, target = graph.edges.source, graph.edges.target
    edges = [
        (source, target, costs.handoff_s * (lane_of[source] != lane_of[target])),
        (earlier, later, costs.switch_s * (lane_of[earlier] != lane_of[later])),
    ]
    start_s, end_s, _ = run_tasks(Tasks.of(seconds, edges), may_compile=False)  # Training must not wait for a compiler.
    if costs.interference:
        widths = np.array([len(lane) for lane in numbers], np.int64)[lane_of]
        start_s, end_s = np.split(_stretched(np.concatenate([start_s, end_s]), widths, costs, len(topology.cores)), 2)
    return Timeline(start_s.tolist(), end_s.tolist(), plan.lanes)


def _stretched(starts_and_ends: Floats, widths: Ints, costs: Costs, cores: int) -> Floats:
    instants, instant_of = np.unique(starts_and_ends, return_inverse=True)
    changes = np.concatenate([widths, -widths])
    running, busy_cores = (np.bincount(instant_of, change).cumsum()[:-1] for change in (np.sign(changes), changes))
    states, state_of = np.unique(running * 2**20 + busy_cores, return_inverse=True)
    factors = np.array([costs.slowdown(*divmod(int(state), 2**20), cores) for state in states], float)
    return np.concatenate([[0.0], np.cumsum(np.diff(instants) * factors[state_of])])[instant_of]


def _turns(plan: Plan) -> list[tuple[int, int]]:
    """(earlier, later) for operators that follow each other on a core."""
    turns: list[tuple[int, int]] = []
    latest: dict[Lane, int] = {}
    owner: dict[int, Lane] = {}
    intact: set[Lane] = set()  # Lanes whose cores nobody else has used since their latest operator.
    for op in plan.order:
        lane = plan.lanes[op]
        if lane in intact:
            turns.append((latest[lane], op))
        else:
            for other in {owner[core] for core in lane if core in owner}:
                turns.append((latest[other], op))
                intact.discard(other)
            owner.update(dict.fromkeys(lane, lane))
            intact.add(lane)
        latest[lane] = op
    return turns

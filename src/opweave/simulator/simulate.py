"""The one simulator: a plan's timeline on cores or on a cluster.

An operator starts when its inputs have arrived, and the operators before it on its lane have ended.
"""

from collections.abc import Sequence

from opweave.core.cluster import Cluster
from opweave.core.costs import Costs
from opweave.core.graph import Buffer, Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.core.topology import Topology
from opweave.simulator.cores import run_on_cores
from opweave.simulator.devices import run_in_order


def simulate(graph: Graph, costs: Costs, plan: Plan, machine: Topology | Cluster) -> Timeline:
    if isinstance(machine, Topology):
        return run_on_cores(graph, costs, plan, machine)
    return run_in_order(graph, costs.on(machine).placed(plan.devices), plan, machine)


def peak_bytes(graph: Graph, timeline: Timeline) -> int:
    """On one machine."""
    return graph.resident_bytes + _peak_of(graph.buffers, timeline)


def peak_bytes_by_device(graph: Graph, timeline: Timeline, devices: int) -> list[int]:
    """What each device's operators hold all step, plus the most that their buffers take at once."""
    held = [0] * devices
    buffers: list[list[Buffer]] = [[] for _ in held]
    for op, (device,) in zip(graph.ops, timeline.lanes, strict=True):
        held[device] += op.memory_bytes
    for buffer in graph.buffers:
        buffers[timeline.lanes[buffer.producer][0]].append(buffer)
    return [size + _peak_of(own, timeline) for size, own in zip(held, buffers, strict=True)]


def _peak_of(buffers: Sequence[Buffer], timeline: Timeline) -> int:
    changes = []
    for buffer in buffers:
        changes.append((timeline.start_s[buffer.producer], buffer.size_bytes))
        if not buffer.kept:
            changes.append((max(timeline.end_s[op] for op in (buffer.producer, *buffer.users)), -buffer.size_bytes))
    peak = live = 0
    for _, change in sorted(changes):
        live += change
        peak = max(peak, live)
    return peak

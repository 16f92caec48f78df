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
    return _peak_bytes(graph.buffers, timeline, graph.resident_bytes)


def peak_bytes_by_device(graph: Graph, timeline: Timeline, devices: int) -> list[int]:
    return [
        _peak_bytes(buffers, timeline, held_bytes)
        for held_bytes, buffers in buffers_by_device(graph, timeline, devices)
    ]


def buffers_by_device(graph: Graph, timeline: Timeline, devices: int) -> list[tuple[int, list[Buffer]]]:
    """What each device's operators hold all step, and the buffers that they make."""
    held = [0] * devices
    buffers: list[list[Buffer]] = [[] for _ in held]
    for op, (device,) in zip(graph.ops, timeline.lanes, strict=True):
        held[device] += op.memory_bytes
    for buffer in graph.buffers:
        buffers[timeline.lanes[buffer.producer][0]].append(buffer)
    return list(zip(held, buffers, strict=True))


def live_bytes(buffers: Sequence[Buffer], timeline: Timeline, held_bytes: int) -> list[tuple[float, int]]:
    """(time, bytes in use) from the start, and after each change. At one instant, frees come first."""
    changes = []
    for buffer in buffers:
        changes.append((timeline.start_s[buffer.producer], buffer.size_bytes))
        if not buffer.kept:
            changes.append((max(timeline.end_s[op] for op in (buffer.producer, *buffer.users)), -buffer.size_bytes))
    live = [(0.0, held_bytes)]
    for at_s, change in sorted(changes):
        live.append((at_s, live[-1][1] + change))
    return live


def _peak_bytes(buffers: Sequence[Buffer], timeline: Timeline, held_bytes: int) -> int:
    return max(size_bytes for _, size_bytes in live_bytes(buffers, timeline, held_bytes))

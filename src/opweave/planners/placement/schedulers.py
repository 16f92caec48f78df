"""What a free device takes, among its ready operators. None of the three ever waits for a better one.

fifo: the one that was ready first.
pct: the one with the longest remaining path, in time under the placement, transfers included.
msr: the one with the highest sum over its successors of 1, +1 if remote, +1 if this is its last missing input, and
+5 if its device is idle (the choosing device counts as idle). Ties go by pct.
"""

from opweave.core.arrays import Ints
from opweave.core.timeline import Timeline
from opweave.planners.placement.instance import Instance
from opweave.simulator.devices import run_dispatched
from opweave.simulator.tasks import Dispatch


def schedule(instance: Instance, devices: Ints, scheduler: str) -> tuple[Ints, Timeline]:
    """`devices` is by operator. Returns the order, and its timeline."""
    seconds, cluster, dispatch = instance.times.placed(devices), instance.cluster, Dispatch.by_arrival()
    if scheduler != "fifo":
        edges = instance.tables.outward
        pairs = devices[edges.target], devices[edges.source]
        edge_s = cluster.latencies_s[pairs] + edges.size_bytes * cluster.seconds_per_byte[pairs]
        remaining_s = instance.remaining_s(seconds, edge_s)
        dispatch = Dispatch.by_priority(remaining_s)
        if scheduler == "msr":
            dispatch = Dispatch.by_successors(remaining_s, instance.graph.edges)
    return run_dispatched(instance.graph, seconds, devices, cluster, dispatch)

"""A placed graph on a cluster: a task per operator, and one per tensor and device that it must reach."""

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.cluster import Cluster
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline, Transfers
from opweave.simulator.events import run_tasks
from opweave.simulator.tasks import NO_ROUTES, NONE, Dispatch, Routes, Tasks


def run_in_order(graph: Graph, seconds: Floats, plan: Plan, cluster: Cluster, may_compile: bool = True) -> Timeline:
    """`seconds` is each operator's time on its device. A caller that cannot wait for Numba clears `may_compile`."""
    devices, order = plan.devices, plan.sequence
    by_device = order[np.argsort(devices[order], kind="stable")]
    same = devices[by_device[:-1]] == devices[by_device[1:]]
    holds = np.array(plan.holds, np.int64).reshape(-1, 2)
    turns = np.concatenate([by_device[:-1][same], holds[:, 0]]), np.concatenate([by_device[1:][same], holds[:, 1]])
    return _run(graph, seconds, devices, cluster, turns, None, may_compile)[1]


def run_dispatched(
    graph: Graph, seconds: Floats, devices: Ints, cluster: Cluster, dispatch: Dispatch
) -> tuple[Ints, Timeline]:
    """A free device takes a ready operator by the rule. Also returns the order that this comes to."""
    return _run(graph, seconds, devices, cluster, (devices[:0], devices[:0]), dispatch)


def _run(
    graph: Graph,
    seconds: Floats,
    devices: Ints,
    cluster: Cluster,
    turns: tuple[Ints, Ints],
    dispatch: Dispatch | None,
    may_compile: bool = True,
) -> tuple[Ints, Timeline]:
    edges, count = graph.edges, len(seconds)
    remote = devices[edges.source] != devices[edges.target]
    destinations = edges.tensor[remote] * len(cluster.devices) + devices[edges.target[remote]]
    _, example, transfer_of = np.unique(destinations, return_index=True, return_inverse=True)
    example = np.flatnonzero(remote)[example]
    producer, size_bytes = edges.source[example], edges.size_bytes[example]
    pairs = devices[producer], devices[edges.target[example]]
    latency_s = cluster.latencies_s[pairs]
    amount, route, routes = transfer_tasks(cluster, *pairs, size_bytes)
    unset = np.full(len(example), NONE)
    tasks = Tasks.of(
        np.concatenate([seconds, amount]),
        [
            (edges.source[~remote], edges.target[~remote], 0.0),
            (producer, count + np.arange(len(example)), 0.0),
            (count + transfer_of, edges.target[remote], latency_s[transfer_of]),
            (*turns, 0.0),
        ],
        np.concatenate([np.full(count, NONE), route]),
        np.concatenate([devices, unset]) if dispatch else None,
    )
    start_s, end_s, order = run_tasks(tasks, routes, dispatch, may_compile)
    transfers = Transfers(producer, *pairs, size_bytes, start_s[count:], end_s[count:] + latency_s)
    lanes = [(device,) for device in range(len(cluster.devices))]
    timeline = Timeline(
        start_s[:count].tolist(), end_s[:count].tolist(), [lanes[device] for device in devices.tolist()], transfers
    )
    return order[order < count], timeline


def transfer_tasks(cluster: Cluster, senders: Ints, receivers: Ints, size_bytes: Floats) -> tuple[Floats, Ints, Routes]:
    """Each transfer's amount and route. One that shares nothing is a task that only takes time."""
    per_byte = cluster.seconds_per_byte[senders, receivers]
    alone_s = size_bytes * per_byte
    route = np.full(len(senders), NONE)
    shared = alone_s > 0
    if not cluster.contention or not shared.any():
        return alone_s, route, NO_ROUTES
    leaving, entering = (ports[senders[shared], receivers[shared]] for ports in cluster.ports)
    _, example, route[shared] = np.unique(leaving << 32 | entering, return_index=True, return_inverse=True)
    used, ports = np.unique(np.column_stack([leaving[example], entering[example]]).ravel(), return_inverse=True)
    bytes_per_s = np.zeros(len(used))
    np.maximum.at(bytes_per_s, ports, np.repeat(1 / per_byte[shared][example], 2))
    return np.where(shared, size_bytes, 0.0), route, Routes(ports, bytes_per_s)

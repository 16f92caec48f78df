"""A plan on the streams of one GPU.

A kernel that needs a share of the GPU runs at full speed while that much is free, and else the running kernels divide
it, max-min fairly. As in a CUDA graph, none waits for the host to launch it. Stream priorities are not modelled.
"""

from collections.abc import Sequence

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.simulator.events import run_tasks
from opweave.simulator.tasks import NONE, Routes, Tasks

GAP_S = 1.5e-6  # Nominal: between two kernels of a stream, even in a CUDA graph.
_LEVELS = 20


def run_on_streams(graph: Graph, seconds: Sequence[float], shares: Floats, plan: Plan) -> Timeline:
    streams, order = plan.devices, plan.sequence
    levels = np.clip(np.ceil(shares * _LEVELS), 1, _LEVELS).astype(np.int64)
    work = np.array(seconds, float) * levels / _LEVELS
    # Each stream and level has a port that caps its rate. The last port is the GPU.
    caps = np.tile(np.arange(1, _LEVELS + 1) / _LEVELS, streams.max() + 1)
    routes = Routes(
        np.column_stack([np.arange(len(caps)), np.full(len(caps), len(caps))]).ravel(), np.append(caps, 1.0)
    )
    by_stream = order[np.argsort(streams[order], kind="stable")]
    same = streams[by_stream[:-1]] == streams[by_stream[1:]]
    earlier, later = np.array(plan.holds, np.int64).reshape(-1, 2).T
    edges = [
        (graph.edges.source, graph.edges.target, 0.0),
        (earlier, later, 0.0),
        (by_stream[:-1][same], by_stream[1:][same], GAP_S),
    ]
    tasks = Tasks.of(work, edges, np.where(work > 0, streams * _LEVELS + levels - 1, NONE))
    start_s, end_s, _ = run_tasks(tasks, routes, may_compile=False)
    return Timeline(start_s.tolist(), end_s.tolist(), plan.lanes)

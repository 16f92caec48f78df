"""The steady-state period of a step that repeats with no barrier: a device goes on once its own actions have ended.

Let paths[e][d] be the longest path from device d's first action to device e's last. The period is that matrix's
greatest cycle mean (Karp), which is exact even where the steps' lengths go round in a pattern.
O(n devices + devices^3). Each transfer keeps the time that it took in the single step, although links may be shared a
little differently once steps overlap.
"""

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.graph import Graph
from opweave.core.timeline import Timeline


def period_s(graph: Graph, timeline: Timeline, devices: int) -> float:
    """The graph's order must be each device's order, and each result must have at most one reader elsewhere."""
    transfers = timeline.transfers
    assert transfers is not None
    delay_s = dict(zip(transfers.producer.tolist(), (transfers.end_s - transfers.start_s).tolist(), strict=True))
    paths_s = list(np.where(np.eye(devices, dtype=bool), 0.0, -np.inf))
    under_way: dict[int, Floats] = {}
    lanes = timeline.lanes
    for number, (op, (device,), seconds) in enumerate(zip(graph.ops, lanes, timeline.durations_s, strict=True)):
        start_s = paths_s[device]
        for source in op.inputs:
            if lanes[source][0] != device:
                start_s = np.maximum(start_s, under_way.pop(source))
        paths_s[device] = start_s + seconds
        if number in delay_s:
            under_way[number] = paths_s[device] + delay_s[number]
    return _greatest_cycle_mean(np.array(paths_s))


def _greatest_cycle_mean(weights: Floats) -> float:
    count = len(weights)
    walks = np.zeros((count + 1, count))  # The heaviest walk of k edges that ends at each device.
    for length in range(count):
        walks[length + 1] = (weights + walks[length]).max(axis=1)
    return float(((walks[-1] - walks[:-1]) / np.arange(count, 0, -1)[:, None]).min(axis=0).max())

"""Puts a file's operators in the order of one worker's step, and gives each its share of the measured time."""

from dataclasses import replace
from heapq import heapify, heappop, heappush

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.graph import Graph, Op, Weight
from opweave.formats.assemble import Workload
from opweave.predict.weights import BACKWARD, weights_of

Passes = tuple[Graph, Floats, tuple[Weight, ...], float]  # The first fields of a Step.


def samples_of(workload: Workload) -> Floats:
    """By profiled step and operator. One that was not in every step has its usual time in all."""
    ops, seconds = workload.file.ops, workload.costs.fastest_s()
    steps = max(len(op.samples_s) for op in ops)
    rows = [
        op.samples_s if len(op.samples_s) == steps > 0 else [usual] * max(steps, 1)
        for op, usual in zip(ops, seconds, strict=True)
    ]
    return np.array(rows, float).T


def passes_of_graph(workload: Workload) -> Passes:
    graph, profile, samples_s = workload.graph, workload.file.profile, samples_of(workload)
    # Operators overlap, and the host works between them; the measured step says what that comes to.
    totals_s = np.maximum(samples_s.sum(axis=1), 1e-30)
    if len(profile.calls_s) == len(samples_s):
        samples_s *= (np.array(profile.calls_s) / totals_s)[:, None]
    elif profile.step_s:
        samples_s *= profile.step_s / np.median(totals_s)
    order, forward = _ordered(graph, keep_order=bool(profile.weights))
    position = {op: place for place, op in enumerate(order)}
    ops = [
        Op(
            graph.ops[op].name,
            phase="forward" if place < forward else "input_grad",
            after=tuple(position[earlier] for earlier in graph.predecessors[op] if earlier in position),
        )
        for place, op in enumerate(order)
    ]
    ops.append(Op("end", phase="input_grad", after=tuple(range(forward, len(ops)))))
    weights = tuple(
        replace(weight, first_use=position.get(weight.first_use), gradient=position.get(weight.gradient))  # type: ignore[arg-type]
        for weight in weights_of(workload, position)
    )
    computing_s = np.column_stack([samples_s[:, order], np.zeros(len(samples_s))])
    return (
        Graph(tuple(ops)),
        computing_s,
        weights,
        max(float((samples_s.sum() - computing_s.sum()) / len(samples_s)), 0),
    )


def _ordered(graph: Graph, keep_order: bool) -> tuple[list[int], int]:
    """The operators but for updates, and how many make the forward pass.

    Unless the order is kept, forward operators run as late as they can, and weight gradients as early.
    """
    stage = [0] * len(graph.ops)
    for number, op in enumerate(graph.ops):
        own = 0 if op.phase == "forward" else 1 if op.phase in BACKWARD else 2
        stage[number] = own or max([0, *(stage[earlier] for earlier in graph.predecessors[number])])
    forward = [number for number, own in enumerate(stage) if own == 0]
    backward = [number for number, own in enumerate(stage) if own == 1]
    if keep_order:
        return forward + backward, len(forward)
    hops = graph.remaining_path_s([float(own == 0) for own in stage])
    order = sorted(forward, key=lambda op: -hops[op])
    waits = {op: sum(stage[earlier] == 1 for earlier in graph.predecessors[op]) for op in backward}
    heapify(ready := [(graph.ops[op].phase != "weight_grad", op) for op, count in waits.items() if not count])
    while ready:
        order.append(heappop(ready)[1])
        for later in waits.keys() & graph.successors[order[-1]]:
            waits[later] -= 1
            if not waits[later]:
                heappush(ready, (graph.ops[later].phase != "weight_grad", later))
    return order, len(forward)

"""Puts a file's operators in the order of one worker's step, and gives each its share of the measured time."""

from dataclasses import replace

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.graph import Graph, Op, Weight
from opweave.core.ordering import topological_order
from opweave.formats.assemble import Workload
from opweave.predict.weights import BACKWARD, weights_of

Passes = tuple[Graph, Floats, tuple[Weight, ...], float]  # The first fields of a WorkerStep.
_FORWARD, _BACKWARD, _UPDATE = range(3)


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
    graph = workload.graph
    profile = workload.file.profile
    samples_s = samples_of(workload)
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
    stage = [_FORWARD] * len(graph.ops)
    for number, op in enumerate(graph.ops):
        if op.phase == "forward":  # It belongs to the latest stage that it depends on.
            stage[number] = max((stage[earlier] for earlier in graph.predecessors[number]), default=_FORWARD)
        elif op.phase in BACKWARD:
            stage[number] = _BACKWARD
        else:
            stage[number] = _UPDATE
    forward = [number for number, own in enumerate(stage) if own == _FORWARD]
    backward = [number for number, own in enumerate(stage) if own == _BACKWARD]
    if keep_order:
        return forward + backward, len(forward)
    hops = graph.remaining_path_s([1.0 if own == _FORWARD else 0.0 for own in stage])
    forward.sort(key=lambda op: -hops[op])
    place = {op: number for number, op in enumerate(backward)}
    needs = [[place[earlier] for earlier in graph.predecessors[op] if earlier in place] for op in backward]
    priorities = [0 if graph.ops[op].phase == "weight_grad" else 1 for op in backward]
    return forward + [backward[number] for number in topological_order(needs, priorities)], len(forward)

"""Turns a trace of threads and streams into one worker's chain of stretches, cut wherever a weight comes in or out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Cluster
from opweave.core.graph import Graph, Op, Weight
from opweave.core.picture import Picture
from opweave.core.plan import Plan
from opweave.formats.assemble import Workload
from opweave.predict.passes import Passes, samples_of
from opweave.predict.weights import BACKWARD
from opweave.simulator.devices import run_in_order

_MOST_STEPS = 8


def replayed(workload: Workload, seconds: Floats) -> Picture:
    """A trace run again in the simulator with these times, each operator on its own thread or stream."""
    names, lanes = np.unique([op.ran_on for op in workload.file.ops], return_inverse=True)
    plan = Plan.on_devices(np.arange(len(lanes)), lanes, "replay")
    timeline = run_in_order(workload.graph, seconds, plan, Cluster.uniform(len(names)))
    return Picture(workload.graph, timeline, names.tolist())


def passes_of_trace(workload: Workload) -> Passes:
    """Each step is replayed without its collectives. An operator's share is the time since the last one ended."""
    graph, records = workload.graph, workload.file.ops
    samples_s = samples_of(workload)[-_MOST_STEPS:] * [op.type != "collective" for op in graph.ops]
    ends_s = np.array([replayed(workload, seconds).timeline.end_s for seconds in samples_s])
    order = np.argsort(ends_s.mean(axis=0), kind="stable")
    shares_s = np.diff(np.maximum.accumulate(ends_s[:, order], axis=1), prepend=0.0)
    phases = [records[op].phase for op in order]
    backward = [place for place, phase in enumerate(phases) if phase in BACKWARD]
    # Clipping and updating follow the last gradient. The end of the step before may come first, and counts as forward.
    updating = np.array([phase == "update" and place > backward[0] for place, phase in enumerate(phases)])
    update_s = float(shares_s[:, updating].sum(axis=1).mean())
    shares_s[:, updating] = 0.0
    clock_s = np.cumsum(shares_s.mean(axis=0))
    turn = max(_start_of_backward(phases, backward), 1)
    first = next((place for place, phase in enumerate(phases[:turn]) if phase == "forward"), 0)
    weights = []
    for place, op in reversed(list(enumerate(order.tolist()))):
        if size_bytes := graph.ops[op].parameter_bytes:
            left = (clock_s[backward[-1]] - clock_s[place]) / (clock_s[backward[-1]] - clock_s[turn - 1] or 1.0)
            use = int(np.searchsorted(clock_s, clock_s[first] + left * (clock_s[turn - 1] - clock_s[first])))
            weights.append(Weight(size_bytes, None, min(use, turn - 1), max(place, turn), graph.ops[op].name))
    cuts = {
        0,
        turn,
        *(weight.first_use or 0 for weight in weights),
        *((weight.gradient or 0) + 1 for weight in weights),
    }
    starts = sorted(cuts)
    stretches_s = np.add.reduceat(np.pad(shares_s, ((0, 0), (0, 2))), starts, axis=1)
    ops = tuple(
        Op(f"stretch {number}", phase="forward" if start < turn else "input_grad", after=(number - 1,) * (number > 0))
        for number, start in enumerate(starts)
    )

    def stretch(place: int | None) -> int:
        return int(np.searchsorted(starts, place or 0, side="right")) - 1

    located = (replace(item, first_use=stretch(item.first_use), gradient=stretch(item.gradient)) for item in weights)
    return Graph(ops), stretches_s, tuple(located), update_s


def _start_of_backward(phases: Sequence[str | None], backward: list[int]) -> int:
    """Kernels of the step before may run first, so it is the first backward operator after most forward ones."""
    forward = [place for place, phase in enumerate(phases) if phase == "forward" and place < backward[-1]]
    middle = forward[len(forward) // 2] if forward else -1
    return next(place for place in backward if place > middle)

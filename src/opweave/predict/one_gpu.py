"""Estimates from a profiler trace what a CUDA graph, and then a second stream, would gain.

In a graph, the busiest stream's kernels follow each other without waiting for the host. Loading data, and whatever
part of the collectives the step waits for, stay as they are. Weight gradients are known by their kernels' names.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from opweave.core.graph import Graph, Op
from opweave.formats.assemble import Workload
from opweave.formats.records import FileOp
from opweave.planners.streams.regions import Region, StreamProblem, plan_multi_stream, plan_one_stream
from opweave.predict.traced import replayed
from opweave.simulator.streams import run_on_streams

_ON_DEVICE = ("kernel", "memcpy", "memset")
_FILLS_GPU_S = 50e-6  # Without a grid's size, a kernel this long is taken to need the whole GPU.


@dataclass(frozen=True)
class GpuEstimate:
    step_s: float  # Measured.
    graph_s: float
    two_streams_s: float
    kernels: int
    weight_gradient_s: float
    notes: list[str]


def estimate_one_gpu(workload: Workload) -> GpuEstimate | None:
    """None unless it is a trace with kernels."""
    file, seconds = workload.file, np.array(workload.costs.fastest_s())
    busy_s: Counter[str] = Counter()
    for op, op_s in zip(file.ops, seconds.tolist(), strict=True):
        busy_s[op.ran_on] += op_s * (op.type == "kernel")
    if file.source.has_data_flow or not file.profile.step_s or not busy_s.total():
        return None
    stream = max(busy_s, key=busy_s.__getitem__)
    chosen = [number for number, op in enumerate(file.ops) if op.ran_on == stream and op.type in _ON_DEVICE]
    kernels, kernel_s = [file.ops[number] for number in chosen], seconds[chosen].tolist()
    graph = _chained(kernels)
    shares = np.array(
        [op.gpu_share or min(op_s / _FILLS_GPU_S, 1.0) for op, op_s in zip(kernels, kernel_s, strict=True)]
    )
    region_shares: dict[int, float] = {}

    def speedup(op: int, region: Region) -> float:
        if region[0] not in region_shares:
            region_shares[region[0]] = float(
                np.average(shares[list(region)], weights=seconds[chosen][list(region)] + 1e-12)
            )
        return 2 / max(float(shares[op]) + region_shares[region[0]], 1.0)

    plans = plan_one_stream(graph), plan_multi_stream(StreamProblem(graph, kernel_s, speedup))
    one_s, two_s = (run_on_streams(graph, kernel_s, shares, plan).makespan_s for plan in plans)
    types, step_s = np.array([op.type for op in file.ops]), file.profile.step_s
    exposed_s = (
        replayed(workload, seconds).timeline.makespan_s
        - replayed(workload, seconds * (types != "collective")).timeline.makespan_s
    )
    outside_s = float(exposed_s + seconds[types == "data_loading"].sum())
    graph_s = min(one_s + outside_s, step_s)
    weight_s = sum(op_s for op, op_s in zip(graph.ops, kernel_s, strict=True) if op.phase == "weight_grad")
    notes = [
        "The gains on one GPU are an estimate from this trace, never checked on a GPU. They assume that the "
        "whole step can be captured. The traced step includes the profiler's own overhead."
    ]
    if not any(op.gpu_share for op in kernels):
        notes.append("The trace has no grid sizes, so a kernel's share of the GPU is guessed from its length.")
    if not weight_s:
        notes.append(
            "No kernel is named as a weight gradient (a linear layer's is not), so none goes on a second stream."
        )
    return GpuEstimate(
        step_s, graph_s, max(graph_s - max(one_s - two_s, 0.0), graph_s / 2), len(kernels), weight_s, notes
    )


def _chained(kernels: list[FileOp]) -> Graph:
    """A weight gradient needs the kernel before it on main. Whatever follows the backward pass waits for all."""
    ops, main, side = list[Op](), tuple[int, ...](), tuple[int, ...]()
    for number, kernel in enumerate(kernels):
        if kernel.phase == "weight_grad":
            ops.append(Op(kernel.name, phase="weight_grad", after=main))
            side += (number,)
        elif kernel.phase == "input_grad":
            ops.append(Op(kernel.name, phase="input_grad", after=main))
            main = (number,)
        else:
            ops.append(Op(kernel.name, after=main + side))
            main, side = (number,), ()
    return Graph(tuple(ops))

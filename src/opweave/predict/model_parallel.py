"""Throughput of one batch spread over devices operator by operator, as `ModelParallel` places it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.estimates import MESSAGE_S
from opweave.core.graph import Graph
from opweave.core.picture import Picture
from opweave.formats.assemble import Workload
from opweave.planners.placement.device_map import Blocks
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import Placer, shortest
from opweave.predict import point
from opweave.predict.point import Job, Point
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep
from opweave.simulator.simulate import peak_bytes_by_device

PARTITIONERS = ("heft", "critical-path", "dfs")


class Spread(NamedTuple):
    point: Point
    partitioner: str
    devices: Mapping[str, int | str]  # For another tool to follow: by module, or by operator for TensorFlow.


def blocks_of(workload: Workload, graph: Graph) -> Blocks:
    if not workload.file.source.has_data_flow:
        raise OpweaveError("A trace has no data flow, so it gives no device_map. Use TrainStep.save_profile.")
    profile = workload.file.profile
    return Blocks(graph, profile.tensors, {weight.name: weight.first_use for weight in profile.weights})


def predict_model_parallel(step: WorkerStep, site: Site, job: Job, workers: int) -> Spread:
    """Raises `OpweaveError` if the model does not fit, or stays on one device. On GPUs, modules stay whole."""
    workload, cluster = step.workload, site.for_job(workers)
    if not workload.file.source.has_data_flow:
        raise OpweaveError("It has no data flow, so what would cross between devices is unknown.")
    message_s = site.receiving.latency_s + MESSAGE_S * step.is_own_profile
    cluster = replace(cluster, network=replace(cluster.network, latency_s=cluster.network.latency_s + message_s))
    footprint, graph = step.footprint, workload.graph
    whole_bytes = footprint.alone_bytes + footprint.activation_bytes * (1 / step.scale - 1)
    unlisted_bytes = max(whole_bytes - sum(op.memory_bytes for op in graph.ops), 0)
    unlisted = unlisted_bytes / (sum(op.parameter_bytes for op in graph.ops) or 1)
    ops = tuple(
        replace(
            op,
            output_bytes=round(op.output_bytes * (1 if op.phase == "weight_grad" else step.scale)),
            memory_bytes=round(op.memory_bytes * max(step.scale, 1) + unlisted * op.parameter_bytes),
        )
        for op in workload.graph.ops
    )
    sharing = float(max(site.slowdowns(step, cluster, workers) / list(map(step.slowdown_on, cluster.devices))))
    factor = sharing * (step.compute_s + step.update_s / job.accumulate) / sum(workload.costs.fastest_s())
    seconds = tuple(
        time * factor if isinstance(time, float | int) else {kind: own * factor for kind, own in time.items()}
        for time in workload.costs.seconds
    )
    is_gpu = list(map(step.runs_on_accelerator, cluster.devices))
    blocks = blocks_of(workload, Graph(ops)) if any(is_gpu) and not step.is_tensorflow else None
    placer = Placer(Instance(blocks.colocated() if blocks else Graph(ops), Costs(seconds=seconds), cluster))
    placement = shortest(*(placer.place(name, "pct") for name in PARTITIONERS), placer.place("heft"))
    if len(set(placement.plan.devices)) == 1:
        raise OpweaveError("Spreading its operators gains nothing: the best placement uses one device.")
    period_s = placement.makespan_s + step.loading_s
    computing_s = max(placer.instance.graph.remaining_path_s(placement.timeline.durations_s))
    parts_s = {
        point.COMPUTE: computing_s,
        point.LOADING: step.loading_s,
        point.WORKER_LINKS: placement.makespan_s - computing_s,
    }
    drawn = Picture(placer.instance.graph, placement.timeline, [device.name for device in cluster.devices])
    layers: list[dict[str, None]] = [{} for _ in range(workers)]
    for op, (device,) in zip(graph.ops, placement.timeline.lanes, strict=True):
        if op.parameter_bytes:
            layers[device][op.layer or op.name] = None
    predicted = Point(
        workers,
        1 / period_s,
        (1 / period_s, 1 / period_s),
        job.accumulate,
        {name: part_s / period_s for name, part_s in parts_s.items()},
        None,
        lambda: drawn,
        memory_bytes=footprint.with_start(peak_bytes_by_device(drawn.graph, drawn.timeline, workers), cluster),
        layers=list(map(list, layers)),
    )
    by_operator = zip(graph.ops, placement.timeline.lanes, strict=True)
    devices: Mapping[str, int | str] = {}
    if step.is_tensorflow:
        devices = {op.name: cluster.devices[device].name for op, (device,) in by_operator}
    elif blocks:
        devices = blocks.device_map(placement.plan, is_gpu)
    return Spread(predicted, placement.partitioner, devices)

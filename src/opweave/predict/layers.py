"""A file's step as the layers of a pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

from opweave.core.errors import OpweaveError
from opweave.core.schedule import Allocation
from opweave.formats.assemble import Workload
from opweave.planners.pipeline.layers import NO_LAYER, assign_layers, measure_layers
from opweave.planners.pipeline.problem import Layer

Item = TypeVar("Item")


def layers_of(workload: Workload, bytes_per_weight: float = 0) -> tuple[tuple[Layer, ...], list[str]]:
    """The layers, and notes on how the file was understood."""
    graph, file = workload.graph, workload.file
    phases = {op.phase for op in graph.ops}
    remedy = "Use a profile from TrainStep.save_profile, or a layer table."
    if not file.source.has_data_flow:
        raise OpweaveError(f"It has no data flow, so what would cross a cut between stages is unknown. {remedy}")
    if not phases & {"input_grad", "weight_grad"}:
        raise OpweaveError(f"It has no backward pass: no operator has the phase input_grad or weight_grad. {remedy}")
    if "forward" not in phases:
        raise OpweaveError(f"It has no forward pass: no operator has the phase forward. {remedy}")
    names, layer_of = assign_layers(graph)
    layers = measure_layers(graph, workload.costs.fastest_s(), names, layer_of, bytes_per_weight)
    notes = []
    if size := file.profile.batch_size:
        notes.append(f"Each micro-batch is taken to be the profiled batch, of {size:,}.")
    saved, for_weight = [0.0] * len(layers), [0.0] * len(layers)
    for record, layer in zip(file.ops, layer_of, strict=True):
        if layer != NO_LAYER:
            saved[layer] += record.saved_bytes
            for_weight[layer] += record.saved_for_weight_bytes
    if any(saved) or any(for_weight) or file.source.kind == "layer table":
        layers = tuple(
            replace(layer, saved_bytes=round(first), saved_for_weight_bytes=round(then))
            for layer, first, then in zip(layers, saved, for_weight, strict=True)
        )
    return layers, notes


def layers_by_device(layers: Sequence[Item], allocation: Allocation, devices: int) -> list[list[Item]]:
    own: list[list[Item]] = [[] for _ in range(devices)]
    for device, (low, high) in zip(allocation.devices, pairwise((*allocation.first_layers, len(layers))), strict=True):
        own[device] += layers[low:high]
    return own

"""What a pipeline's layers need in memory, and how much has to be recomputed to keep to a limit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from opweave.capture.dependencies import graph_of
from opweave.core.graph import Graph
from opweave.core.schedule import Schedule
from opweave.distributed.pipeline.staging import COPIES_OF_A_WEIGHT
from opweave.ir.program import Program
from opweave.planners.pipeline.cuts import balance, looped
from opweave.planners.pipeline.layers import measure_layers
from opweave.planners.pipeline.planner import check_layers, evaluate, plan_pipeline
from opweave.planners.pipeline.problem import Layer, PipelineProblem
from opweave.rewrites.recomputation import Recomputation
from opweave.rewrites.uses import Uses

PIECE_BYTES = 2**23  # Of the weight gradients that one piece makes.
_SHARES_SAVED = (0.8, 0.65, 0.5, 0.35, 0.2, 0.0)
_CLUSTERS_PER_RANK = 4


def layers_of(program: Program, graph: Graph, seconds: Sequence[float]) -> tuple[tuple[Layer, ...], list[int]]:
    """For a program with units. Also returns each instruction's layer."""
    units = [instruction.place.unit for instruction in program.instructions]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(filter(None, units)))}
    layer_of = [numbers.get(unit, len(numbers) - 1) for unit in units]  # The gate has none.
    resident_bytes, users = [0] * len(numbers), Uses(program).users
    for ref in program.inputs:
        if ref.buffer in program.parameter_names and (readers := [layer_of[op] for op in users[ref.buffer]]):
            copies = 1
            if ref.buffer in program.gradient_buffers:  # A large gradient is there twice while it is added.
                copies = COPIES_OF_A_WEIGHT + (ref.extent_bytes > PIECE_BYTES)
            for layer in {min(readers), max(readers)}:  # A tied weight is at both ends.
                resident_bytes[layer] += copies * ref.extent_bytes
    layers = measure_layers(graph, seconds, list(numbers), layer_of)
    pairs = zip(layers, resident_bytes, strict=True)
    return tuple(replace(layer, resident_bytes=size_bytes) for layer, size_bytes in pairs), layer_of


def added_bytes(limit_bytes: float) -> float:
    """A bound on one piece's small gradients, which are in memory twice while they are added."""
    return min(2 * PIECE_BYTES, limit_bytes / (COPIES_OF_A_WEIGHT + 1))


def least_limit_bytes(problem: PipelineProblem, name: str) -> int:
    """With the cuts that need least, and enough micro-batches in flight to keep every rank busy."""
    check_layers(problem)
    devices, microbatches = problem.devices, problem.microbatches
    name = "gpipe" if name == "gpipe" else "1f1b"
    leads = [microbatches if name == "gpipe" else min(devices - stage, microbatches) for stage in range(devices)]
    allocation = balance(replace(problem, memory_limit_bytes=0), looped(devices, devices), leads)
    unlimited = replace(problem, memory_limit_bytes=math.inf)
    return max(evaluate(unlimited, plan_pipeline(unlimited, name, allocation)).peak_bytes)


def fitting(
    program: Program,
    with_units: Callable[[Program], Program],
    bare: PipelineProblem,
    name: str,
    planned: PipelineProblem | None,
    schedule: Schedule | None,
) -> Program:
    """With units, and as little recomputation as lets it fit; or else the most. `bare` lacks only the layers.

    It has to fit the `schedule`, if one was `planned` for the same layers.
    """

    def fits(candidate: Program) -> bool:
        graph = graph_of(candidate, [1] * len(candidate.instructions), gate_backward=False)
        layers, _ = layers_of(candidate, graph, [op.estimate_s for op in graph.ops])
        problem = replace(bare, layers=layers, memory_limit_bytes=math.inf)
        room_bytes = bare.memory_limit_bytes - problem.unplanned_bytes
        if planned and schedule and len(planned.layers) == len(layers):
            return max(evaluate(problem, schedule).peak_bytes) <= room_bytes
        return least_limit_bytes(problem, name) <= room_bytes

    if fits(candidate := with_units(program)):
        return candidate
    recomputation = Recomputation(program)
    for share in _SHARES_SAVED:
        if fits(candidate := with_units(recomputation.keeping(share, 1 / (_CLUSTERS_PER_RANK * bare.devices)))):
            break
    return candidate

"""Gradient fast-forwarding and modulo allocation (Oh et al. 2022): send the input gradient on before any W.

Fast-forward has one stage on each device, and prefers F, then I, then W. Modulo deals groups of layers round the
devices, and prefers I, then F, then W. Ties go to the earlier micro-batch. Both are list schedules, with their cost,
and a W that has just begun can hold up an urgent move.
"""

from opweave.core.schedule import Allocation
from opweave.planners.pipeline.cuts import balance, looped, most_stages
from opweave.planners.pipeline.greedy import entry_caps, list_schedule
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.stages import Stages, require_room_for_one


def fast_forward(problem: PipelineProblem, allocation: Allocation | None) -> tuple[Stages, list[int]]:
    stages = Stages(problem, allocation or balance(problem, looped(problem.devices, problem.devices)))
    return stages, _order(stages, backward_rank=problem.microbatches)


def modulo(problem: PipelineProblem, allocation: Allocation | None) -> tuple[Stages, list[int]]:
    stages = Stages(problem, allocation or balance(problem, looped(problem.devices, modulo_stages(problem))))
    return stages, _order(stages, backward_rank=-problem.microbatches)


def modulo_stages(problem: PipelineProblem) -> int:
    """The most groups for which a hand-over takes at most half a group's forward. Larger groups make whole rounds."""
    layers, devices = problem.layers, problem.devices
    mean_bytes = sum(layer.output_bytes for layer in layers[:-1]) / max(len(layers) - 1, 1)
    handover_s = problem.link.transfer_s(mean_bytes) + problem.action_s
    forward_s = sum(layer.forward_s for layer in layers)
    if 2 * handover_s * len(layers) <= forward_s:
        return most_stages(problem)
    return min(max(int(forward_s / (2 * handover_s)) // devices, 1) * devices, most_stages(problem))


def _order(stages: Stages, backward_rank: int) -> list[int]:
    require_room_for_one(stages)
    return list_schedule(stages, [0] * stages.count + [backward_rank] * stages.count, entry_caps(stages))

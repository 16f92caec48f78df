"""GPipe and 1F1B: one stage on each device, which sends a gradient on only after its whole backward pass.

GPipe runs all forwards first. 1F1B gives stage s of S a lead of S - s forwards, and then alternates. There are no ties.
O(n log n). Neither can adapt its order to a memory limit: only the cuts can move.
"""

from opweave.core.schedule import Allocation
from opweave.planners.pipeline.cuts import balance, looped
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.skeletons import by_leads
from opweave.planners.pipeline.stages import Stages, require_room, require_room_for_one


def gpipe(problem: PipelineProblem, allocation: Allocation | None) -> tuple[Stages, list[int]]:
    count = len(allocation.devices) if allocation else problem.devices
    return _with_leads(problem, allocation, [problem.microbatches] * count, "gpipe")


def one_f_one_b(problem: PipelineProblem, allocation: Allocation | None) -> tuple[Stages, list[int]]:
    count = len(allocation.devices) if allocation else problem.devices
    return _with_leads(problem, allocation, [min(count - s, problem.microbatches) for s in range(count)], "1f1b")


def _with_leads(
    problem: PipelineProblem, allocation: Allocation | None, leads: list[int], name: str
) -> tuple[Stages, list[int]]:
    allocation = allocation or balance(problem, looped(problem.devices, problem.devices), leads)
    stages, sequence = Stages(problem, allocation, range(len(leads))), by_leads(leads, problem.microbatches)
    need_bytes, limit_bytes = stages.peak_bytes(sequence), problem.memory_limit_bytes
    if max(leads) == 1:
        require_room_for_one(stages)
    require_room(need_bytes, limit_bytes, f"The {name} schedule", "use auto, which keeps fewer micro-batches in flight")
    return stages, sequence

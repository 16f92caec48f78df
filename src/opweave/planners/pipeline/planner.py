"""Plans a pipeline by any of the named schedules."""

from itertools import pairwise

from opweave.core.errors import OpweaveError
from opweave.core.schedule import PIPELINE_SCHEDULES, Allocation, Schedule
from opweave.planners.pipeline.auto import NAMED, auto
from opweave.planners.pipeline.evaluation import Evaluation, evaluate
from opweave.planners.pipeline.problem import PipelineProblem

MOST_DEVICES, MOST_FORWARDS = 512, 2**17


def plan_pipeline(problem: PipelineProblem, name: str, allocation: Allocation | None = None) -> Schedule:
    """Given an allocation, only the order is planned. The same arguments always give the same schedule."""
    return plan_and_evaluate(problem, name, allocation).schedule


def plan_and_evaluate(problem: PipelineProblem, name: str, allocation: Allocation | None = None) -> Evaluation:
    if name not in PIPELINE_SCHEDULES:
        raise OpweaveError(f"The schedule must be one of {', '.join(PIPELINE_SCHEDULES)}; not {name!r}.")
    check_size(problem.devices, len(allocation.devices) if allocation else problem.devices, problem.microbatches)
    check_layers(problem, allocation)
    if name == "auto":
        return auto(problem, allocation)
    stages, sequence = NAMED[name](problem, allocation)
    return evaluate(problem, stages.schedule(sequence, name))


def check_size(devices: int, stages: int, microbatches: int) -> None:
    if devices < 1 or microbatches < 1:
        raise OpweaveError("A pipeline needs at least one device and one micro-batch.")
    if devices > MOST_DEVICES:
        raise OpweaveError(f"A pipeline can have at most {MOST_DEVICES} devices, not {devices:,}.")
    if stages * microbatches > MOST_FORWARDS:
        raise OpweaveError(
            f"{stages:,} stages times {microbatches:,} micro-batches is more than the limit of {MOST_FORWARDS:,}. "
            "Use fewer micro-batches."
        )


def check_layers(problem: PipelineProblem, allocation: Allocation | None = None) -> None:
    layers, devices = len(problem.layers), problem.devices
    if devices > layers:
        raise OpweaveError(
            f"There are {devices} devices but only {layers} layer{'s' * (layers != 1)}, and each device needs one. "
            f"Use at most {layers}."
        )
    if allocation and not (
        set(allocation.devices) == set(range(devices))
        and len(allocation.first_layers) == len(allocation.devices)
        and allocation.first_layers[0] == 0
        and all(low < high for low, high in pairwise((*allocation.first_layers, layers)))
    ):
        raise OpweaveError(f"{allocation} does not spread {layers} layers over {devices} devices.")

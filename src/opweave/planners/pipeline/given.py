"""Time an order that was planned elsewhere.

Such an order names stages but not their layers. They are cut by cost as for any schedule, with room for as many
micro-batches as the order keeps in flight. O(n), and the cost of cutting. Its author may have cut them otherwise.
"""

from collections.abc import Sequence

from opweave.core.errors import OpweaveError
from opweave.core.schedule import Action, Schedule
from opweave.planners.pipeline.cuts import balance
from opweave.planners.pipeline.evaluation import Evaluation, evaluate
from opweave.planners.pipeline.planner import check_size
from opweave.planners.pipeline.problem import PipelineProblem


def evaluate_given(
    problem: PipelineProblem, devices: tuple[int, ...], actions: Sequence[tuple[Action, ...]], name: str
) -> Evaluation:
    """`devices` is by stage, and `actions` by device."""
    check_size(problem.devices, len(devices), problem.microbatches)
    if len(devices) > (layers := len(problem.layers)):
        raise OpweaveError(
            f"The schedule has {len(devices)} stages, but the model has only {layers} layer{'s' * (layers != 1)}, "
            "and each stage needs one. Split the model into more layers."
        )
    in_flight, most = [0] * len(devices), [1] * len(devices)
    for own in actions:
        for kind, stage, _ in own:
            in_flight[stage] += (kind == "F") - (kind in "IB")
            most[stage] = max(most[stage], in_flight[stage])
    allocation = balance(problem, devices, most if len(devices) == problem.devices else ())
    return evaluate(problem, Schedule(allocation, tuple(actions), name))

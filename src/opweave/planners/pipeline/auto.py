"""The best of the named schedules, with their weight gradients placed anew."""

from opweave.core.schedule import Allocation
from opweave.planners.pipeline.classic import gpipe, one_f_one_b
from opweave.planners.pipeline.evaluation import Evaluation, evaluate
from opweave.planners.pipeline.fill import fill, time_sequence
from opweave.planners.pipeline.out_of_order import fast_forward, modulo
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.stages import MemoryLimitError, Stages

NAMED = {"gpipe": gpipe, "1f1b": one_f_one_b, "modulo": modulo, "fast-forward": fast_forward}


def auto(problem: PipelineProblem, allocation: Allocation | None) -> Evaluation:
    drafts = []
    for name, planner in NAMED.items():
        try:
            stages, sequence = planner(problem, allocation)
        except MemoryLimitError:
            if name == "fast-forward" and not drafts:
                raise
            continue
        drafts.append(time_sequence(stages, sequence))
        skeleton = [code for code in sequence if code < stages.moves]
        drafts += [fill(Stages(problem, stages.allocation), skeleton, share, 0.0) for share in (0.0, 1.0)]
    best = min(drafts, key=lambda draft: draft[:2])
    return evaluate(problem, best.stages.schedule(best.sequence, "auto"))

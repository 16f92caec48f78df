"""Races the choices that a search had too few steps to tell apart: close kernels, then the finalists and tiles.

It runs after the step has settled. Since the arms are close, its steps are nearly as fast as the winner's.
"""

from collections import defaultdict
from dataclasses import replace

from opweave.core.graph import Graph
from opweave.search.race import Pace, Race
from opweave.search.request import Request, Verdict
from opweave.search.trial import Steps, Trial

_Choice = tuple[str, int]  # Operators with one signature and thread count share a kernel.


def refine(request: Request, verdict: Verdict) -> Steps[Verdict]:
    graph = request.graphs[verdict.trial.variant]
    decided: dict[_Choice, int] = {}
    finalists = []
    for trial in verdict.finalists:
        finalists.append((yield from _with_raced_kernels(graph, trial, decided)))
    finalists += request.trials_in_tiles(finalists[0], verdict.costs)
    arms = sorted(finalists, key=lambda trial: not _is_serial(trial))  # Ties go to it.
    race = Race(arms, Pace.for_calls_of(verdict.step_s))
    while not race.is_over:
        observation = yield race.arm
        race.observe(observation.step_s)

    seconds = race.seconds()
    best = min(finalists, key=lambda trial: (trial is not race.leader, seconds.get(trial)))
    kept = (best, *(trial for trial in finalists if _is_serial(trial) and trial is not best))
    return replace(verdict, finalists=kept, step_s=seconds.get(best, verdict.step_s), is_refined=True)


def _with_raced_kernels(graph: Graph, trial: Trial, decided: dict[_Choice, int]) -> Steps[Trial]:
    """Two steps are a round of every open choice's race, each judged by its own operators' times."""
    assert trial.plan is not None
    choices = [(op.signature, len(lane)) for op, lane in zip(graph.ops, trial.plan.lanes, strict=True)]
    members: dict[_Choice, list[int]] = defaultdict(list)
    for op, choice in enumerate(choices):
        if trial.kernels[op] != trial.runners_up[op] and choice not in decided:
            members[choice].append(op)
    pace = Pace(warm_ups=0, timed=1)
    races = {choice: Race([trial.kernels[op], trial.runners_up[op]], pace) for choice, (op, *_) in members.items()}
    both = trial, replace(trial, kernels=trial.runners_up)
    while running := [choice for choice, race in races.items() if not race.is_over]:
        for arm in both:
            observation = yield arm
            durations_s = observation.timeline().durations_s
            for choice in running:
                races[choice].observe(sum(durations_s[op] for op in members[choice]))
    decided.update({choice: race.leader for choice, race in races.items()})
    kernels = tuple(decided.get(choice, kernel) for choice, kernel in zip(choices, trial.kernels, strict=True))
    return trial if kernels == trial.kernels else replace(trial, kernels=kernels, runners_up=kernels)


def _is_serial(trial: Trial) -> bool:
    return trial.plan is not None and trial.plan.made_by == "serial"

"""Search allocation and order together for the least span of any device, and then the least period.

1. Allocations: one stage on each device, and several, folded (a V) or looped.
2. For each, a few skeletons from `recipes`, filled with weight gradients; then all recipes, best allocation first.
3. The leaders' boundaries move, and their stages join I and W into B, while that helps. Last, single actions shift.
4. The simulator ranks the leaders and any named schedule that could be as good, so none of those is ever better.

Ties go to the least makespan. The work is bounded by a count of moves, not by the clock, so plans repeat. It is a
heuristic: it proves nothing about the optimum, and may miss an allocation that fits a very tight limit.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from opweave.core.schedule import Allocation
from opweave.planners.pipeline.classic import gpipe, one_f_one_b
from opweave.planners.pipeline.cuts import balance, folded, looped, most_stages, moved_boundaries
from opweave.planners.pipeline.drafts import TimedSequence, is_better, time_sequence
from opweave.planners.pipeline.evaluation import Evaluation, evaluate
from opweave.planners.pipeline.fill import fillings
from opweave.planners.pipeline.out_of_order import fast_forward, modulo
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.recipes import Recipe, recipes_for
from opweave.planners.pipeline.shifts import improve_by_shifts
from opweave.planners.pipeline.stages import MemoryLimitError, Stages, require_room_for_one

NAMED = {"1f1b": one_f_one_b, "gpipe": gpipe, "fast-forward": fast_forward, "modulo": modulo}

_STAGES_PER_DEVICE = (3, 4, 6, 8)
_LEAST_WORK, _MOST_WORK, _PASSES = 1_500_000, 5_000_000, 120  # Work is in moves; a million take about half a second.
_RECIPE_PASSES, _PASS_WORK = 3, 40  # What making a skeleton costs, and what any pass costs besides its moves.
_FIRST_RECIPES = 2
_LEADERS = 3
_SHIFTS_PER_ACTION = 30
_MOST_ACTIONS_COMPARED = 20_000  # Simulating the runners-up is worth this much.


@dataclass
class _Entry:
    """The best so far for one shape of allocation."""

    draft: TimedSequence
    recipe: Recipe


class _ScheduleSearch:
    def __init__(self, problem: PipelineProblem) -> None:
        self.problem, self.best_s = problem, math.inf
        moves = 2 * min(len(problem.layers), 2 * problem.devices) * problem.microbatches
        self.budget = min(max(_PASSES * moves, _LEAST_WORK), _MOST_WORK)
        self.work = 0
        self._seen: set[tuple[Allocation, tuple[int, ...], int]] = set()

    def within(self, share: float) -> bool:
        return self.work < share * self.budget

    def attempt(self, entry: _Entry, stages: Stages, recipe: Recipe) -> bool:
        """Returns whether the entry improved."""
        busiest_s = max(stages.load_s) * self.problem.microbatches
        if busiest_s > entry.draft.span_s or max(stages.least_bytes()) > self.problem.memory_limit_bytes:
            return False
        pass_work = stages.moves * self.problem.microbatches + _PASS_WORK
        self.work += _RECIPE_PASSES * pass_work
        skeleton, before = recipe(stages), entry.draft
        key = stages.allocation, tuple(stages.joined), hash(tuple(skeleton))
        if not skeleton or key in self._seen:
            return False
        self._seen.add(key)
        for draft in fillings(stages, skeleton, entry.draft.span_s):
            self.work += pass_work
            if draft.beats(entry.draft):
                entry.draft = draft
                entry.recipe = recipe
                self.best_s = min(self.best_s, draft.span_s)
        return entry.draft is not before

    def explore(self, candidates: list[Stages]) -> list[_Entry]:
        """Returns the entries, best first."""
        entries: list[_Entry] = []
        for stages in candidates:
            if max(stages.load_s) * self.problem.microbatches <= self.best_s and (self.within(0.4) or not entries):
                recipes = recipes_for(stages)
                entries.append(entry := _Entry(TimedSequence.unfit(stages), recipes[0]))
                for recipe in recipes[:_FIRST_RECIPES]:  # The second is a list schedule, which always fits.
                    self.attempt(entry, stages, recipe)
        for entry in sorted(entries, key=lambda entry: entry.draft.span_s):
            for recipe in recipes_for(entry.draft.stages)[_FIRST_RECIPES:]:
                if self.within(0.6):
                    self.attempt(entry, entry.draft.stages, recipe)
        return sorted(entries, key=lambda entry: entry.draft.span_s)

    def refine(self, entry: _Entry, may_move: bool) -> None:
        def vary(allocation: Allocation, joined: Collection[int]) -> bool:
            self.work += len(self.problem.layers) + 10 * len(allocation.devices)
            return self.attempt(entry, Stages(self.problem, allocation, joined), entry.recipe)

        count, layers = entry.draft.stages.count, len(self.problem.layers)
        if self.problem.action_s:  # Each B saves an action.
            for joined in dict.fromkeys((1, self.problem.devices, count)):
                vary(entry.draft.stages.allocation, range(joined))
        distance = max(layers // count // 4, 1) * may_move
        while distance and self.within(0.85):
            stages = entry.draft.stages
            moves = moved_boundaries(stages.allocation, layers, distance)
            if not any(self.within(0.85) and vary(other, stages.joined) for other in moves):
                distance //= 2


def auto(problem: PipelineProblem, allocation: Allocation | None) -> Evaluation:
    named = []
    for planner in NAMED.values():
        with suppress(MemoryLimitError):
            named.append(planner(problem, allocation))
    allocations = [allocation] if allocation else [*_allocations(problem), *(each.allocation for each, _ in named)]
    candidates = [Stages(problem, each) for each in dict.fromkeys(allocations)]
    fitting = [stages for stages in candidates if max(stages.least_bytes()) <= problem.memory_limit_bytes]
    if not fitting and not named:
        require_room_for_one(min(candidates, key=lambda stages: max(stages.least_bytes())))

    search = _ScheduleSearch(problem)
    leaders = search.explore(fitting)[:_LEADERS]
    for entry in leaders:
        search.refine(entry, may_move=allocation is None)
    drafts = [entry.draft for entry in leaders] + [time_sequence(*plan) for plan in named]
    drafts.sort(key=lambda draft: draft[:3])
    actions = len(drafts[0].sequence)
    if (tries := min((search.budget - search.work) // (actions + _PASS_WORK), _SHIFTS_PER_ACTION * actions)) > actions:
        drafts.insert(0, improve_by_shifts(drafts[0], tries))
    return _simulated_best(drafts, [sequence for _, sequence in named])


def _allocations(problem: PipelineProblem) -> Iterator[Allocation]:
    devices = problem.devices
    yield balance(problem, looped(devices, devices))
    if devices == 1:
        return
    counts = [2 * devices, 2 * devices - 1, *(each * devices for each in _STAGES_PER_DEVICE)]
    for count in dict.fromkeys(min(count, most_stages(problem)) for count in counts):
        yield balance(problem, folded(devices, count))
        yield balance(problem, looped(devices, count))


def _simulated_best(drafts: list[TimedSequence], named: list[list[int]]) -> Evaluation:
    def simulated(draft: TimedSequence) -> Evaluation:
        return evaluate(draft.stages.problem, draft.stages.schedule(draft.sequence, "auto"))

    best, actions = simulated(drafts[0]), 0
    for draft in drafts[1:]:
        if not any(draft.sequence is sequence for sequence in named):
            actions += len(draft.sequence)
            if actions > _MOST_ACTIONS_COMPARED or draft.sequence is drafts[0].sequence:
                continue
        least = draft[:3]
        if any(draft.stages.sending_s):  # Queued transfers are no lower bound, but unhindered ones are.
            _, first_s, makespan_s, stages, _ = time_sequence(draft.stages, draft.sequence, queued=False)
            least = max(first_s, max(stages.load_s) * stages.problem.microbatches), first_s, makespan_s
        if is_better(least, _score(best)) and is_better(_score(other := simulated(draft)), _score(best)):
            best = other
    return best


def _score(evaluation: Evaluation) -> tuple[float, float, float]:
    return evaluation.span_s, evaluation.step_s, evaluation.makespan_s

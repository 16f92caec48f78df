"""From the profile to the winner: plan, race the best plans on real steps, plan again, and race eager."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.planners.auto import NAMED_PLANNERS, ranked_plans
from opweave.planners.problem import Problem
from opweave.search.profile import ladder, profile
from opweave.search.samples import Samples
from opweave.search.trial import EAGER, Observation, Steps, Trial

_PLANS_PER_HEAT = 4
_WORTH_RACING = 1.15  # A plan simulated to take longer than this times the best is left out.
_EAGER_STEPS = 3
# Plans aim below the default limit of 1.25 times the ordinary peak, because real lanes drift from the plan.
_DEFAULT_MEMORY_FACTOR = 1.15


@dataclass(frozen=True)
class Request:
    graphs: Sequence[Graph]  # Equivalent variants, eager's own first.
    topology: Topology
    schedule: str
    memory_limit_bytes: int | None

    def problem(self, variant: int, costs: Costs) -> Problem:
        graph = self.graphs[variant]
        limit_bytes = self.memory_limit_bytes or int(_DEFAULT_MEMORY_FACTOR * self.graphs[0].ordinary_peak_bytes)
        return Problem(graph, costs, self.topology, max(limit_bytes, graph.ordinary_peak_bytes))

    def plans(self, variant: int, costs: Costs) -> list[Plan]:
        """The plans worth racing, best first."""
        problem = self.problem(variant, costs)
        if self.schedule != "auto":
            return [NAMED_PLANNERS[self.schedule](problem)]
        ranked = ranked_plans(problem)
        close = [plan for seconds, plan in ranked if seconds <= _WORTH_RACING * ranked[0][0]]
        return _unlike_each_other(close, costs)


@dataclass(frozen=True)
class Verdict:
    trial: Trial  # The best plan, even if eager was faster.
    costs: Costs
    step_s: float | None = None  # The two are None when nothing was timed.
    eager_s: float | None = None


def search(request: Request) -> Steps[Verdict]:
    samples = yield from profile(request.graphs, request.topology, climb=request.schedule != "serial")
    first = [samples.trial(plan) for plan in request.plans(samples.variant, samples.costs())]
    heat = yield from _heat(first, rounds=2)
    samples.measure_crowding([(trial.plan, seen[-1].timeline) for trial, seen in heat.items()])  # type: ignore[misc]
    _learn(samples, heat)
    second = [samples.trial(plan) for plan in request.plans(samples.variant, samples.costs())]
    finalists = second if request.schedule != "auto" else _distinct([_ranked(heat)[0], *second])[:_PLANS_PER_HEAT]
    heat = yield from _heat(finalists, rounds=2)
    # Wide machines spend more steps on the profile, so they have fewer for the final.
    final = yield from _heat(_ranked(heat)[:2], rounds=3 if len(ladder(request.topology)) <= 2 else 1)
    _learn(samples, final)
    winner = _ranked({trial: heat[trial] + seen for trial, seen in final.items()})[0]
    eager = yield from _heat([EAGER], _EAGER_STEPS)
    # The first eager step faults its memory in, and the first run of a plan loads it.
    eager_s = median(observation.step_s for observation in eager[EAGER][1:])
    step_s = median(observation.step_s for observation in (heat[winner] + final[winner])[1:])
    return Verdict(winner, samples.costs(), step_s, eager_s)


def decide_without_timing(request: Request) -> Verdict:
    """For deterministic mode: eager's variant, kernels and thread count, which give eager's bits.

    A step that is being recorded, or has a rare shape, runs eagerly; so results cannot depend on which ones did.
    """
    graph = request.graphs[0]
    costs = Costs(tuple({1: op.estimate_s} for op in graph.ops))
    return Verdict(Trial(NAMED_PLANNERS["serial"](request.problem(0, costs)), 0, (0,) * len(graph.ops)), costs)


def _heat(trials: list[Trial], rounds: int) -> Steps[dict[Trial, list[Observation]]]:
    """Interleaved, so that a slow spell of the machine falls on all alike."""
    seen: dict[Trial, list[Observation]] = {trial: [] for trial in trials}
    for trial in trials * rounds:
        seen[trial].append((yield trial))
    return seen


def _ranked(heat: dict[Trial, list[Observation]]) -> list[Trial]:
    """Disturbances only ever add time, so a plan is judged by the faster half of its steps."""

    def score_s(trial: Trial) -> float:
        times = sorted(seen.timeline.makespan_s for seen in heat[trial] if seen.timeline)
        return median(times[: (len(times) + 1) // 2])

    return sorted(heat, key=score_s)


def _learn(samples: Samples, heat: dict[Trial, list[Observation]]) -> None:
    for trial, observations in heat.items():
        for observation in observations:
            if observation.timeline:
                samples.add(trial, observation.timeline)


def _distinct(trials: list[Trial]) -> list[Trial]:
    return list({(trial.plan, trial.kernels): trial for trial in trials}.values())


def _unlike_each_other(plans: list[Plan], costs: Costs) -> list[Plan]:
    """The simulator errs most on how much to run side by side, so the race should span that choice."""
    weights = costs.at(1)
    total = sum(weights) or 1.0
    chosen: dict[tuple[str, int], Plan] = {}
    for plan in plans:
        mean_inverse_width = sum(weight / len(lane) for weight, lane in zip(weights, plan.lanes, strict=True)) / total
        chosen.setdefault((plan.made_by, round(mean_inverse_width * 20)), plan)
    return list(chosen.values())[:_PLANS_PER_HEAT]

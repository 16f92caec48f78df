"""From the profile to a first winner, in under 30 steps: plan, race the best plans, and plan again."""

from opweave.core.costs import Costs
from opweave.core.plan import Plan
from opweave.core.timeline import Timeline
from opweave.planners.serial import plan_serial
from opweave.search.profile import profile
from opweave.search.race import Pace, Race
from opweave.search.request import MOST_PLANS_RACED, Request, Verdict
from opweave.search.samples import Samples
from opweave.search.trial import OWN_KERNEL, Steps, Trial
from opweave.simulator.simulate import simulate

_SHORTEST_S = 1e-6  # A program may have no operators.


def search(request: Request) -> Steps[Verdict]:
    samples = yield from profile(request.graphs, request.topology, climb=request.schedule != "serial")
    plans = request.plans(samples.variant, samples.costs())
    if any(lane != request.topology.whole for plan in plans for lane in plan.lanes):
        if request.schedule == "auto":  # The simulator cannot foresee what else competes for the lanes' cores.
            plans = _distinct([*plans, plan_serial(request.problem(samples.variant, samples.costs()))])
        fastest = yield from _heat(samples, plans)
        plans = request.plans(samples.variant, samples.costs())  # Now it is known how operators slow each other.
        if request.schedule == "auto":
            plans = [fastest, *plans][: MOST_PLANS_RACED - 1]
    costs = samples.costs()
    if request.schedule == "auto":  # It suffers least from load, and `auto` must never be behind it.
        plans.append(plan_serial(request.problem(samples.variant, costs)))
    finalists = tuple(map(samples.trial, _distinct(plans)))
    simulated_s = simulate(samples.graph, costs, plans[0], request.topology).makespan_s
    return Verdict(finalists, costs, step_s=max(simulated_s, _SHORTEST_S), profiled_s=max(simulated_s, _SHORTEST_S))


def decide_without_timing(request: Request, as_eager: bool) -> Verdict:
    """In order, on all threads, with every rewrite and opweave's own kernels.

    `as_eager`, with eager's program and kernels instead. Then results cannot depend on which calls ran eagerly.
    """
    variant, kernel = (0, 0) if as_eager else (len(request.graphs) - 1, OWN_KERNEL)
    ops = request.graphs[variant].ops
    costs = Costs(tuple({1: op.estimate_s} for op in ops))
    kernels = tuple(min(kernel, op.kernels - 1) for op in ops)
    return Verdict((Trial(plan_serial(request.problem(variant, costs)), variant, kernels),), costs)


def _heat(samples: Samples, plans: list[Plan]) -> Steps[Plan]:
    """Runs each plan twice, learns from its timelines, and returns the fastest."""
    trials = {plan: samples.trial(plan) for plan in plans}
    race = Race(plans, Pace(warm_ups=0, timed=1))
    runs: list[tuple[Plan, Timeline]] = []
    for plan in plans * 2:
        observation = yield trials[plan]
        runs.append((plan, observation.timeline()))
        race.observe(runs[-1][1].makespan_s)  # The call itself may have loaded the plan.
    samples.measure_crowding(runs[len(plans) :])
    for plan, timeline in runs:
        samples.add(trials[plan], timeline)
    return race.leader


def _distinct(plans: list[Plan]) -> list[Plan]:
    distinct: dict[object, Plan] = {}
    for plan in plans:
        distinct.setdefault((plan.order, plan.lanes), plan)
    return list(distinct.values())

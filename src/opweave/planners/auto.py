"""Plan in several ways, and rank the plans in the simulator.

The published methods are always among the candidates, so the best is never worse than they are in
simulation. Large graphs get fewer styles, which bounds the planning time.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from opweave.core.plan import Plan
from opweave.planners.critical_path import Style, plan_critical_path
from opweave.planners.hill_climb import plan_hill_climb
from opweave.planners.problem import Problem
from opweave.planners.serial import plan_serial
from opweave.planners.width import plan_width
from opweave.simulator.simulate import simulate

NAMED_PLANNERS: dict[str, Callable[[Problem], Plan]] = {
    "serial": plan_serial,
    "width": plan_width,
    "hill-climb": plan_hill_climb,
}
SCHEDULES = ("auto", *NAMED_PLANNERS)
_OPERATORS_TO_PLAN = 30_000  # Summed over styles.


def ranked_plans(problem: Problem) -> list[tuple[float, Plan]]:
    """Distinct plans with their simulated makespans, best first; ties go to the simpler method."""
    plans = [planner(problem) for planner in NAMED_PLANNERS.values()]
    affordable = max(1, _OPERATORS_TO_PLAN // max(1, len(problem.graph.ops)))
    plans += [plan_critical_path(problem, style) for style in _styles(len(problem.topology.cores))[:affordable]]
    distinct: dict[object, Plan] = {}
    for plan in plans:
        distinct.setdefault((plan.order, plan.lanes), plan)
    scored = [
        (simulate(problem.graph, problem.costs, plan, problem.topology).makespan_s, plan) for plan in distinct.values()
    ]
    return sorted(scored, key=lambda pair: pair[0])


def _styles(cores: int) -> list[Style]:
    narrowest = sorted({max(1, cores // 8), max(1, cores // 4)})
    styles = [
        Style(price=0.1, cover=2),
        Style(price=0.0, cover=4),
        Style(price=0.2, cover=2, prompt_updates=False),
        Style(price=0.0, cover=1, prompt_updates=False),
        Style(price=0.4, cover=1),
        Style(price=0.2, cover=1),
        Style(price=0.4, cover=4, prompt_updates=False),
        Style(price=0.7, cover=2),
        Style(price=0.0, cover=1e6, prompt_updates=False),
    ]
    return [replace(style, narrowest=width) for style, width in product(styles, narrowest)]

"""Plan in several ways, and rank the plans in the simulator.

The published methods are always among the candidates, so the best is never worse than they are in
simulation. Large graphs get fewer styles, which bounds the planning time.
"""

from collections.abc import Callable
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
    prices_and_covers = [(0.2, 2.0), (0.0, 4.0), (0.0, 1.0), (0.4, 1.0), (0.1, 2.0), (0.2, 1.0), (0.7, 2.0), (0.0, 1e6)]
    return [Style(price, cover, narrowest=width) for (price, cover), width in product(prices_and_covers, narrowest)]

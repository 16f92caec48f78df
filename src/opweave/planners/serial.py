"""Program order, with every thread on every operator: what eager PyTorch does."""

from opweave.core.plan import Plan
from opweave.planners.problem import Problem


def plan_serial(problem: Problem) -> Plan:
    count = len(problem.graph.ops)
    return Plan(tuple(range(count)), (problem.topology.whole,) * count, "serial")

"""What a search is asked to plan, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.tiles import RowOp, TiledGraph, check_tiling
from opweave.core.topology import Topology
from opweave.planners.auto import NAMED_PLANNERS, ranked_plans
from opweave.planners.problem import Problem
from opweave.planners.tiles import tiled_plans
from opweave.search.trial import Trial
from opweave.simulator.simulate import simulate

MOST_PLANS_RACED = 4
NEARBY_FACTOR = 4.0  # Shapes whose work differs by less than this share one search.
_WORTH_RACING = 1.15  # A plan simulated to take longer than this times the best is left out.
# Plans aim below the default limit of 1.25 times the ordinary peak, because real lanes drift from the plan.
_DEFAULT_MEMORY_FACTOR = 1.15


@dataclass(frozen=True)
class Request:
    graphs: Sequence[Graph]  # Equivalent variants, eager's own first.
    topology: Topology
    schedule: str
    memory_limit_bytes: int | None
    family: str = ""  # If the program serves many lengths: its inputs' sizes, as expressions.
    row_ops: Callable[[int], Mapping[int, RowOp]] = lambda _: {}  # Of a variant. Few searches get as far as to ask.

    @property
    def estimate_s(self) -> float:
        return sum(op.estimate_s for op in self.graphs[0].ops)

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

    def trials_in_tiles(self, best: Trial, costs: Costs) -> list[Trial]:
        """Those worth racing against it."""
        if self.schedule != "auto" or len(self.topology.cores) == 1 or best.plan is None:
            return []
        problem, row_ops = self.problem(best.variant, costs), self.row_ops(best.variant)
        best_s, trials = simulate(problem.graph, costs, best.plan, self.topology).makespan_s, []
        for seconds, tiling, plan in tiled_plans(problem, row_ops):
            needed = {op: row_ops[op].kernel for chain in tiling for op in chain.ops}
            kernels = tuple(needed.get(op, kernel) for op, kernel in enumerate(best.kernels))
            if seconds <= _WORTH_RACING * best_s:
                trials.append(replace(best, plan=plan, kernels=kernels, runners_up=kernels, tiling=tiling))
        return trials

    def checked_graph(self, trial: Trial) -> TiledGraph:
        """The one that its plan is for. Raises `InvalidPlanError`."""
        assert trial.plan is not None
        problem = self.problem(trial.variant, Costs(()))
        if trial.tiling:
            check_tiling(problem.graph, self.row_ops(trial.variant), trial.tiling, trial.kernels)
        tiled = TiledGraph(problem.graph, trial.tiling)
        check_plan(tiled.graph, trial.plan, self.topology, problem.memory_limit_bytes)
        return tiled


@dataclass(frozen=True)
class Verdict:
    finalists: tuple[Trial, ...]  # Best first.
    costs: Costs
    step_s: float = 0.0  # Of the best; simulated until it has run. The times are 0 when nothing was timed.
    profiled_s: float = 0.0  # What the best would take on the machine as it was while it was profiled.
    is_refined: bool = False  # Whether the close choices have been raced.
    raced_s: tuple[float, float] | None = None  # A whole call with this graph, and in eager.

    @property
    def trial(self) -> Trial:
        return self.finalists[0]


def _unlike_each_other(plans: list[Plan], costs: Costs) -> list[Plan]:
    """The simulator errs most on how much to run side by side, so the race should span that choice."""
    weights = costs.at(1)
    total = sum(weights) or 1.0
    chosen: dict[tuple[str, int], Plan] = {}
    for plan in plans:
        mean_inverse_width = sum(weight / len(lane) for weight, lane in zip(weights, plan.lanes, strict=True)) / total
        chosen.setdefault((plan.made_by, round(mean_inverse_width * 20)), plan)
    return list(chosen.values())[:MOST_PLANS_RACED]

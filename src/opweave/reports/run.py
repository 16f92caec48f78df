"""One scheduled program as it last ran."""

from dataclasses import dataclass

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.timeline import Sample, Timeline
from opweave.core.topology import Topology
from opweave.simulator.simulate import simulate


@dataclass(frozen=True)
class Run:
    graph: Graph
    plan: Plan
    timeline: Timeline  # Measured.
    topology: Topology
    costs: Costs | None  # None until the search for this very shape has ended.
    rewrites: tuple[str, ...]
    samples: tuple[Sample, ...] = ()  # Of recent settled steps.

    def simulated(self) -> Timeline | None:
        return simulate(self.graph, self.costs, self.plan, self.topology) if self.costs else None

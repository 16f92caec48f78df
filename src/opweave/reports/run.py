"""One scheduled program as it last ran."""

from dataclasses import dataclass, replace

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.picture import Picture
from opweave.core.plan import Plan
from opweave.core.tiles import TiledGraph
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
    rewrites: tuple[str, ...] = ()
    samples: tuple[Sample, ...] = ()  # Of recent settled steps.
    untiled: "Run | None" = None  # If it ran in tiles: the same with each operator whole, as a profile has it.

    def in_tiles(self, tiled: TiledGraph) -> "Run":
        """So far its costs are those of whole operators."""
        whole, count = self.topology.whole, len(tiled.whole.ops)
        samples = [
            own._replace(durations_s=tiled.whole_durations_s(own.durations_s, len(whole))) for own in self.samples
        ]
        timeline = tiled.whole_timeline(self.timeline, whole)
        plan = Plan(tuple(range(count)), tuple(timeline.lanes), self.plan.made_by)
        untiled = replace(self, graph=tiled.whole, plan=plan, timeline=timeline, samples=tuple(samples))
        return replace(self, costs=self.costs and tiled.costs(self.costs), untiled=untiled)

    @property
    def picture(self) -> Picture:
        rows = 1 + max((lane[-1] for lane in self.timeline.lanes), default=0)  # Spare hyper-threads count on.
        return Picture(
            self.graph, self.timeline, [f"core {core}" for core in range(max(rows, len(self.topology.cores)))]
        )

    def simulated(self) -> Timeline | None:
        return simulate(self.graph, self.costs, self.plan, self.topology) if self.costs else None

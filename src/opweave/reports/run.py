"""One scheduled program as it last ran."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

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

    def for_changing_sizes(self, growth: float, calls_s: Sequence[float]) -> "Run":
        """With its activations grown by that factor, and its operators' times in proportion to those calls."""
        graph, gradients = self.graph, {weight.gradient for weight in self.graph.weights}

        def grown(size_bytes: int, op: int) -> int:
            return size_bytes if op in gradients or graph.ops[op].phase == "update" else round(size_bytes * growth)

        ops = (replace(op, output_bytes=grown(op.output_bytes, number)) for number, op in enumerate(graph.ops))
        buffers = (replace(each, size_bytes=grown(each.size_bytes, each.producer)) for each in graph.buffers)
        timeline, factor = self.timeline, fmean(calls_s) / self.timeline.makespan_s
        shares = np.array(timeline.durations_s) / timeline.makespan_s
        start_s, end_s = ([seconds * factor for seconds in times] for times in (timeline.start_s, timeline.end_s))
        return replace(
            self,
            graph=replace(graph, ops=tuple(ops), buffers=tuple(buffers)),
            timeline=replace(timeline, start_s=start_s, end_s=end_s),
            costs=self.costs and _adding_up_to(fmean(calls_s), self.costs, len(self.topology.cores)),
            samples=tuple(Sample(call_s, shares * call_s) for call_s in calls_s),
        )

    @property
    def picture(self) -> Picture:
        rows = 1 + max((lane[-1] for lane in self.timeline.lanes), default=0)  # Spare hyper-threads count on.
        return Picture(
            self.graph, self.timeline, [f"core {core}" for core in range(max(rows, len(self.topology.cores)))]
        )

    def simulated(self) -> Timeline | None:
        return simulate(self.graph, self.costs, self.plan, self.topology) if self.costs else None


class ChangingSizes(NamedTuple):
    """What a profile has where calls differ: the memory of the largest, and the times of the recent ones."""

    largest: Run
    growth: float  # Of the largest call, against the shape of that run's graph.
    calls_s: Sequence[float]


def _adding_up_to(total_s: float, costs: Costs, threads: int) -> Costs:
    factor = total_s / (sum(costs.at(threads)) or total_s)
    curves = ({count: seconds * factor for count, seconds in curve.items()} for curve in costs.curves)
    return replace(costs, curves=tuple(curves))

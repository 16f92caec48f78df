"""Checks a schedule with the one checker, and times it with the one simulator."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opweave.core.check import check_placement
from opweave.core.cluster import Cluster
from opweave.core.graph import Graph
from opweave.core.schedule import Schedule
from opweave.core.timeline import Timeline
from opweave.planners.pipeline.lowering import Lowered, lower
from opweave.planners.pipeline.period import period_s
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.stages import Stages, require_room
from opweave.simulator.devices import run_in_order


@dataclass(frozen=True)
class Evaluation:
    """All times are simulated. Lists are by device."""

    schedule: Schedule
    graph: Graph  # An operator per action, named as in PyTorch's CSV.
    timeline: Timeline
    spans_s: list[float]  # From its first action's start to its last one's end.
    busy_s: list[float]
    peak_bytes: list[int]  # Saved and resident.

    @property
    def makespan_s(self) -> float:
        return self.timeline.makespan_s

    @property
    def span_s(self) -> float:
        return max(self.spans_s)

    @property
    def bubble(self) -> float:
        """The share of the longest span in which the average device is idle."""
        return max(1 - sum(self.busy_s) / len(self.busy_s) / self.span_s, 0.0) if self.span_s else 0.0

    @cached_property
    def step_s(self) -> float:
        """Steps cannot follow faster than the first device's span, and can always follow at the longest span."""
        if self.spans_s[self.schedule.allocation.devices[0]] == self.span_s:
            return self.span_s
        return min(period_s(self.graph, self.timeline, len(self.spans_s)), self.span_s)


def evaluate(problem: PipelineProblem, schedule: Schedule) -> Evaluation:
    """Raises `OpweaveError` if the schedule is incomplete, deadlocks or passes the memory limit."""
    stages = Stages(problem, schedule.allocation)
    graph, costs, plan, _ = lowered = lower(stages, schedule)
    peak_bytes, limit_bytes = _peak_bytes(stages, lowered), problem.memory_limit_bytes
    require_room(peak_bytes, limit_bytes, "The schedule", "keep fewer micro-batches in flight")
    cluster = Cluster.uniform(problem.devices, problem.link)
    cluster = replace(cluster, devices=tuple(replace(device, memory_bytes=limit_bytes) for device in cluster.devices))
    check_placement(graph, costs, plan, cluster)
    seconds, devices = np.array(costs.seconds, float), plan.devices
    timeline = run_in_order(graph, seconds, plan, cluster, may_compile=False)
    first_s, last_s = np.full(problem.devices, np.inf), np.zeros(problem.devices)
    np.minimum.at(first_s, devices, timeline.start_s)
    np.maximum.at(last_s, devices, timeline.end_s)
    busy_s = np.bincount(devices, seconds, problem.devices)
    return Evaluation(schedule, graph, timeline, (last_s - first_s).tolist(), busy_s.tolist(), peak_bytes)


def _peak_bytes(stages: Stages, lowered: Lowered) -> list[int]:
    """By order and not by time, in which actions that take no time would hide what they hold."""
    codes = []
    for kind, stage, _ in lowered.actions:
        if kind != "W":
            codes.append(stage if kind == "F" else stages.backward(stage))
        if kind in "WB":
            codes.append(stages.moves + stage)
    return stages.peak_bytes(codes)

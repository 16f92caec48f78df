"""A pipeline schedule: how long a step takes, what each device holds, and a picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from rich.console import Group, RenderableType

from opweave.core.cluster import Device
from opweave.core.graph import Graph
from opweave.core.picture import Picture
from opweave.core.timeline import Timeline
from opweave.core.units import format_bytes, format_seconds
from opweave.formats.records import Source
from opweave.planners.pipeline.evaluation import Evaluation
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.stages import Stages
from opweave.predict.layers import layers_by_device
from opweave.reports.figures import Band, Figure, Figures, memory_figure, timeline_figure
from opweave.reports.origin import origin_of
from opweave.reports.tables import first_and_last, plain, summary, table
from opweave.reports.timeline import draw_timeline

_MOST_DEVICES_SHOWN, _MOST_STAGES_SHOWN, _MOST_ACTIONS_LISTED = 16, 4, 200


@dataclass(frozen=True)
class PipelineReport:
    problem: PipelineProblem
    source: Source
    evaluation: Evaluation
    notes: Sequence[str] = ()
    resident_bytes: Sequence[int] = ()  # By layer: its weights, with their gradients and optimizer state.
    devices: Sequence[Device] = ()  # If there is a cluster.

    @property
    def device_names(self) -> list[str]:
        return [device.name for device in self.devices] or [f"device{number}" for number in range(self.problem.devices)]

    def _by_device(self, by_layer: Sequence[int]) -> list[int]:
        return list(map(sum, layers_by_device(by_layer, self.evaluation.schedule.allocation, self.problem.devices)))

    @property
    def picture(self) -> Picture:
        return Picture(self.evaluation.graph, self.evaluation.timeline, self.device_names)

    @property
    def finding(self) -> str:
        times = " from estimated times" * (self.source.times == "estimated")
        step_s, bubble = self.evaluation.step_s, self.evaluation.bubble
        return f"A step takes {format_seconds(step_s)} (simulated{times}), with a bubble of {bubble:.2%}."

    @cached_property
    def facts(self) -> dict[str, Any]:
        evaluation, layers, schedule = self.evaluation, self.problem.layers, self.evaluation.schedule
        bounds = pairwise((*schedule.allocation.first_layers, len(layers)))
        planned_bytes = self._by_device([layer.resident_bytes for layer in layers])
        saved_bytes = [peak - held for peak, held in zip(evaluation.peak_bytes, planned_bytes, strict=True)]
        peak_bytes = [
            round(saved + held + self.problem.unplanned_bytes)
            for saved, held in zip(saved_bytes, self._by_device(self.resident_bytes), strict=True)
        ]
        return {
            "format": "opweave-pipeline",
            "version": 1,
            "schedule": schedule.made_by,
            "devices": self.problem.devices,
            "microbatches": self.problem.microbatches,
            "makespan_s": evaluation.makespan_s,
            "step_s": evaluation.step_s,
            "span_s": evaluation.span_s,
            "bubble": evaluation.bubble,
            "simulated": True,
            **origin_of(self.source, self.notes),
            "stages": [[layer.name for layer in layers[low:high]] for low, high in bounds],
            "stage_devices": schedule.allocation.devices,
            "busy_s": evaluation.busy_s,
            "peak_saved_bytes": saved_bytes,
            "peak_bytes": peak_bytes,
            "fits": all(need <= device.memory_bytes for need, device in zip(peak_bytes, self.devices, strict=False)),
            "actions": [[action.name for action in own] for own in schedule.actions],
        }

    def _rows(self) -> list[tuple[str, str]]:
        facts, limit_bytes = self.facts, self.problem.memory_limit_bytes
        sizes = f"stages: {len(facts['stages'])}, devices: {facts['devices']}, micro-batches: {facts['microbatches']}"
        limit = f", of {format_bytes(limit_bytes)} allowed" if limit_bytes < float("inf") else ""
        if any(layer.resident_bytes for layer in self.problem.layers):
            limit = ""  # It is the devices' whole memory.
        verdict = "" if facts["fits"] else ", which does not fit"
        return [
            ("schedule", f"{facts['schedule']}; {sizes}"),
            ("one step alone", format_seconds(facts["makespan_s"])),
            ("longest span", format_seconds(facts["span_s"])),
            ("saved bytes", f"at most {format_bytes(max(facts['peak_saved_bytes']))} on a device{limit}"),
            ("memory", f"at most {format_bytes(max(facts['peak_bytes']))} on a device{verdict}"),
        ]

    def _devices(self) -> RenderableType:
        facts = self.facts
        stages: list[list[str]] = [[] for _ in self.device_names]
        for stage, (names, device) in enumerate(zip(facts["stages"], facts["stage_devices"], strict=True)):
            stages[device].append(f"{stage}: {names[0]}" + f" to {names[-1]}" * (len(names) > 1))
        listed = [", ".join(first_and_last(own, _MOST_STAGES_SHOWN, "{} more".format)) for own in stages]
        rows = [
            [name, f"{busy_s / (facts['step_s'] or 1):.0%}", format_bytes(peak), own]
            for name, busy_s, peak, own in zip(
                self.device_names, facts["busy_s"], facts["peak_saved_bytes"], listed, strict=True
            )
        ]
        shown = first_and_last(rows, _MOST_DEVICES_SHOWN, lambda more: [f"{more} more"])
        return table(("device", "busy", "saved", "stages"), shown)

    def _by_phase(self) -> Band:
        """A B is drawn as its two gradients, one after the other."""
        graph, timeline, schedule = self.evaluation.graph, self.evaluation.timeline, self.evaluation.schedule
        weight_grad_s = Stages(self.problem, schedule.allocation).weight_grad_s
        ops, start_s, end_s, lanes = list(graph.ops), list(timeline.start_s), list(timeline.end_s), list(timeline.lanes)
        critical = set(graph.critical_path(timeline.durations_s))
        for number, op in enumerate(graph.ops):
            if op.type == "B":
                middle_s = end_s[number] - weight_grad_s[int(op.name.partition("B")[0])]
                critical.update([len(ops)] * (number in critical))
                ops.append(replace(op, phase="weight_grad"))
                start_s.append(middle_s)
                end_s.append(end_s[number])
                lanes.append(lanes[number])
                end_s[number] = middle_s
        split = Timeline(start_s, end_s, lanes, timeline.transfers)
        return Band("simulated", Picture(Graph(tuple(ops)), split, self.device_names), critical)

    def _figures(self) -> Iterator[Figure | None]:
        yield timeline_figure(self._by_phase())
        yield memory_figure("Saved bytes", [Band("simulated", self.picture)], by_device=True)

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [plain(self.finding, "bold"), summary(self._rows(), self.facts["notes"])]
        parts += ["", self._devices(), "", Figures(self._figures, [draw_timeline(self._by_phase().picture)])]
        if len(self.evaluation.graph.ops) <= _MOST_ACTIONS_LISTED:
            parts += ["", summary(zip(self.device_names, map(" ".join, self.facts["actions"]), strict=True))]
        return Group(*parts)

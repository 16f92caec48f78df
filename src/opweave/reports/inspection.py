"""What a graph or trace holds: size, work, critical path, width, parameters and the costliest operators."""

import heapq
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from opweave.core.decoder import CONFIG_KIND
from opweave.core.picture import Picture, rows_without_overlap
from opweave.core.timeline import Timeline
from opweave.core.units import format_bytes, format_seconds
from opweave.formats.assemble import Workload
from opweave.planners.width import GUIDELINE, average_width, recommendations
from opweave.predict.traced import replayed
from opweave.reports.figures import Band, Figure, Figures, thread_figure, timeline_figure
from opweave.reports.origin import origin_of
from opweave.reports.tables import plain, summary, table

_COSTLIEST = 10


class Inspection:
    def __init__(self, workload: Workload, cores: int = 1, sockets: int = 1) -> None:
        self._workload, self._cores, self._sockets = workload, cores, sockets

    @cached_property
    def replay(self) -> Picture | None:
        """Of a trace, from its durations and edges alone."""
        graph, file = self._workload.graph, self._workload.file
        if file.source.has_data_flow or not len(graph.edges.source) or not all(op.ran_on for op in file.ops):
            return None
        return replayed(self._workload, np.array(self._workload.costs.fastest_s(), float))

    def _earliest(self) -> Picture:
        """Every operator as soon as its inputs exist, which shows the graph's width."""
        graph = self._workload.graph
        spans: list[tuple[float, float]] = []
        for predecessors, seconds in zip(graph.predecessors, self._workload.costs.fastest_s(), strict=True):
            start_s = max((spans[op][1] for op in predecessors), default=0.0)
            spans.append((start_s, start_s + seconds))
        order = sorted(range(len(spans)), key=spans.__getitem__)
        rows = dict(zip(order, rows_without_overlap(spans[op] for op in order), strict=True))
        start_s_by_op, end_s_by_op = zip(*spans, strict=True)
        timeline = Timeline(start_s_by_op, end_s_by_op, [(rows[op],) for op in range(len(spans))])
        return Picture(graph, timeline, [f"lane {row}" for row in range(max(rows.values()) + 1)])

    def _figures(self) -> Iterator[Figure | None]:
        title = "simulated replay" if self.replay else "simulated, with a free device for every operator"
        yield timeline_figure(Band(title, self.replay or self._earliest(), unphased=self._workload.unphased))
        yield thread_figure(self._workload.graph, [op.seconds_by_threads for op in self._workload.file.ops])

    @cached_property
    def facts(self) -> dict[str, Any]:
        graph, file, seconds = self._workload.graph, self._workload.file, self._workload.costs.fastest_s()
        phases: dict[str, float] = {}
        for op, op_s in zip(file.ops, seconds, strict=True):
            phases[op.phase or "other"] = phases.get(op.phase or "other", 0.0) + op_s
        has_width = file.source.has_data_flow and any(op.type for op in graph.ops)
        width = average_width(graph) if has_width else None
        advice = {} if file.source.kind == CONFIG_KIND else recommendations(width, self._cores, self._sockets)
        pools, threads = advice.get(GUIDELINE, (None, None))
        costliest = heapq.nlargest(_COSTLIEST, range(len(seconds)), key=seconds.__getitem__)
        return {
            "ops": len(graph.ops),
            "edges": len(graph.edges.source),
            "work_s": sum(seconds),
            "critical_path_s": max(graph.remaining_path_s(seconds)),
            "average_width": width,
            "cores": self._cores,
            "sockets": self._sockets,
            "pools": pools,
            "threads": threads,
            "recommendations": {name: {"pools": own[0], "threads": own[1]} for name, own in advice.items()},
            "parameter_bytes": sum(op.parameter_bytes for op in graph.ops),
            "step_s": file.profile.step_s,
            "replay_s": self.replay.timeline.makespan_s if self.replay else None,
            "work_s_by_phase": phases,
            "costliest": [
                {"name": graph.ops[op].name, "type": graph.ops[op].type, "seconds": seconds[op]} for op in costliest
            ],
            "counts": file.source.counts,
            **origin_of(file.source),
        }

    def __rich__(self) -> RenderableType:
        facts = self.facts
        work_s, path_s = facts["work_s"], facts["critical_path_s"]
        estimated = " (estimated)" * facts["estimated"]
        rows = [
            ("size", f"{facts['ops']:,} operators, {facts['edges']:,} edges"),
            ("work", format_seconds(work_s) + estimated),
            ("critical path", format_seconds(path_s) + estimated),
            ("average width", "unknown" if facts["average_width"] is None else f"{facts['average_width']:.2f}"),
            ("parameters", format_bytes(facts["parameter_bytes"]) if facts["parameter_bytes"] else "none recorded"),
        ]
        for name, own in facts["recommendations"].items():
            rows.append((name, f"{own['pools']} x {own['threads']} (pools x threads) on {self._cores} cores"))
        if work_s and set(phases := facts["work_s_by_phase"]) != {"other"}:
            rows.append(
                ("phases", ", ".join(f"{phase} {part_s / work_s:.0%}" for phase, part_s in phases.items() if part_s))
            )
        if facts["step_s"] is not None:
            replay = f" (replay, simulated: {format_seconds(facts['replay_s'])})" if facts["replay_s"] else ""
            rows.append(("measured step", format_seconds(facts["step_s"]) + replay))
        if facts["counts"]:
            counts = (f"{name.replace('_', ' ')} {count:,}" for name, count in facts["counts"].items())
            rows.append(("in the file", ", ".join(counts)))
        costliest = [
            (op["name"], op["type"], format_seconds(op["seconds"]), f"{op['seconds'] / (work_s or 1):.1%}")
            for op in facts["costliest"]
            if op["seconds"]
        ]
        has_room = path_s and self._workload.file.source.has_data_flow
        room = f" Running operators side by side can gain at most {work_s / path_s:.2f}x." if has_room else ""
        return Group(
            plain(f"{facts['source'][:1].upper()}{facts['source'][1:]}.{room}", "bold"),
            summary(rows, facts["notes"]),
            Figures(self._figures),
            "",
            table(("costliest operator", "type", "time", "share"), costliest),
        )

"""A placement: how long it takes, why, and how far from the best possible that can be."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from rich.console import Group, RenderableType

from opweave.core.picture import Picture
from opweave.core.units import format_bytes, format_seconds
from opweave.formats.records import Source
from opweave.planners.names import AUTO, SCHEDULERS
from opweave.planners.placement.bound import Bound
from opweave.planners.placement.instance import Instance
from opweave.planners.placement.placer import OWN_ORDER, Placement
from opweave.reports.figures import Band, Figure, Figures, memory_figure, timeline_figure
from opweave.reports.origin import origin_of
from opweave.reports.tables import plain, summary, table
from opweave.reports.timeline import draw_timeline
from opweave.simulator.simulate import peak_bytes_by_device

_MOST_DEVICES_SHOWN = 16


@dataclass(frozen=True)
class PlacementReport:
    instance: Instance
    source: Source
    placement: Placement
    bound: Bound
    heft: Placement | None = None
    compared: Sequence[Placement] = ()
    unphased: Collection[int] = ()
    notes: Sequence[str] = ()

    @property
    def device_names(self) -> list[str]:
        return [device.name for device in self.instance.cluster.devices]

    @property
    def picture(self) -> Picture:
        return Picture(self.instance.graph, self.placement.timeline, self.device_names)

    @property
    def finding(self) -> str:
        makespan_s, bound_s = self.placement.makespan_s, self.bound.seconds
        if not self.source.has_data_flow:
            gap = "but no tensor is counted as crossing between devices, since a trace has no data flow"
        elif makespan_s <= bound_s * (1 + 1e-9):
            gap = "which is optimal"
        elif bound_s:
            gap = f"at most {max(makespan_s / bound_s - 1, 0.001):.1%} above the optimum"
        else:
            gap = "above a bound of 0"
        times = " from estimated times" * (self.source.times == "estimated")
        return f"A step takes {format_seconds(makespan_s)} (simulated{times}), {gap}."

    @cached_property
    def facts(self) -> dict[str, Any]:
        placement, timeline, names = self.placement, self.placement.timeline, self.device_names
        devices, transfers = placement.plan.devices, timeline.transfers
        assert transfers is not None
        counts, busy_s = (
            np.bincount(devices, weights, len(names)).tolist() for weights in (None, timeline.durations_s)
        )
        memory_bytes = peak_bytes_by_device(self.instance.graph, timeline, len(names))
        facts = {
            "format": "opweave-placement",
            "version": 1,
            "makespan_s": placement.makespan_s,
            "lower_bound_s": min(self.bound.seconds, placement.makespan_s),  # They can differ by rounding.
            "lower_bound_reason": self.bound.reason,
            "heft_s": self.heft.makespan_s if self.heft else None,
            "partitioner": placement.partitioner,
            "scheduler": placement.scheduler,
            "simulated": True,
            **origin_of(self.source, [*self.notes, *self._unnamed_kinds()]),
            "transfers": len(transfers.producer),
            "transferred_bytes": int(transfers.size_bytes.sum()),
            "devices": {
                name: {"ops": counts[number], "busy_s": busy_s[number], "memory_bytes": memory_bytes[number]}
                for number, name in enumerate(names)
            },
            "ops": {
                op.name: {"device": names[lane[0]], "start_s": start_s, "end_s": end_s}
                for op, lane, start_s, end_s in zip(
                    self.instance.graph.ops, timeline.lanes, timeline.start_s, timeline.end_s, strict=True
                )
            },
        }
        if self.compared:
            facts["compare"] = [
                {"partitioner": other.partitioner, "scheduler": other.scheduler, "makespan_s": other.makespan_s}
                for other in self.compared
            ]
        return facts

    def _unnamed_kinds(self) -> list[str]:
        """A misspelt kind would otherwise only make the placement slow."""
        named = {kind for seconds in self.instance.costs.seconds if isinstance(seconds, dict) for kind in seconds}
        present = self.instance.cluster.kinds
        absent, unnamed = sorted(named.difference(present)), [kind for kind in present if kind not in named]
        if not absent or not unnamed:
            return []
        return [f"The graph has times for {absent}, which the cluster lacks, and none for its {unnamed}."]

    def _deciding_chain(self) -> str:
        """Back from the last operator, through whatever each was waiting for."""
        timeline, predecessors = self.placement.timeline, self.instance.graph.predecessors
        before: dict[int, int] = {}
        latest: dict[tuple[int, ...], int] = {}
        for op in self.placement.plan.order:
            before[op] = latest.get(timeline.lanes[op], -1)
            latest[timeline.lanes[op]] = op
        op, count, computing_s = int(np.argmax(timeline.end_s)), 0, 0.0
        while op >= 0:
            count, computing_s = count + 1, computing_s + timeline.end_s[op] - timeline.start_s[op]
            if before[op] >= 0 and timeline.end_s[before[op]] >= timeline.start_s[op]:
                op = before[op]
            else:
                remote = (source for source in predecessors[op] if timeline.lanes[source] != timeline.lanes[op])
                op = max(remote, key=lambda source: self._arrival_s(source, op), default=-1)
        waiting_s = max(self.placement.makespan_s - computing_s, 0.0)
        return (
            f"{count:,} operators in a row: {format_seconds(computing_s)} computing, "
            f"{format_seconds(waiting_s)} waiting for transfers"
        )

    def _arrival_s(self, source: int, op: int) -> float:
        timeline = self.placement.timeline
        arrivals = self._arrivals_s[source, timeline.lanes[op][0]]
        return max(end_s for end_s in arrivals if end_s <= timeline.start_s[op])

    @cached_property
    def _arrivals_s(self) -> dict[tuple[int, int], list[float]]:
        transfers = self.placement.timeline.transfers
        assert transfers is not None
        arrivals: dict[tuple[int, int], list[float]] = {}
        columns = transfers.producer, transfers.receiver, transfers.end_s
        for producer, receiver, end_s in zip(*(column.tolist() for column in columns), strict=True):
            arrivals.setdefault((producer, receiver), []).append(end_s)
        return arrivals

    def _rows(self) -> list[tuple[str, str]]:
        facts, placement = self.facts, self.placement
        method = placement.partitioner + f" + {placement.scheduler}" * (placement.scheduler != OWN_ORDER)
        rows = [
            ("placed by", "auto: annealing from the best of the standard methods" if method == AUTO else method),
            ("lower bound", f"{format_seconds(facts['lower_bound_s'])}: {self.bound.reason}"),
        ]
        if heft_s := facts["heft_s"]:
            rows.append(("HEFT", f"{format_seconds(heft_s)}; this takes {placement.makespan_s / heft_s:.2f} of that"))
        return [
            *rows,
            ("set by", self._deciding_chain()),
            ("transfers", f"{facts['transfers']:,}, {format_bytes(facts['transferred_bytes'])} in all"),
        ]

    def _devices(self) -> RenderableType:
        facts, rows = self.facts["devices"], []
        used = [device for device in self.instance.cluster.devices if facts[device.name]["ops"]]
        used.sort(key=lambda device: -facts[device.name]["busy_s"])
        for device in used[:_MOST_DEVICES_SHOWN]:
            own = facts[device.name]
            limit = f" of {format_bytes(device.memory_bytes)}" if np.isfinite(device.memory_bytes) else ""
            busy = f"{own['busy_s'] / (self.placement.makespan_s or 1):.0%}"
            rows.append((device.name, f"{own['ops']:,}", busy, format_bytes(own["memory_bytes"]) + limit))
        others = ((len(used) - len(rows), "more in use"), (len(facts) - len(used), "unused"))
        return table(("device", "operators", "busy", "memory"), rows + [(f"{n} {what}",) for n, what in others if n])

    def _comparison(self) -> RenderableType:
        cells = {(other.partitioner, other.scheduler): format_seconds(other.makespan_s) for other in self.compared}
        columns = (*SCHEDULERS, OWN_ORDER)
        rows = [
            (partitioner, *(cells.get((partitioner, scheduler), "") for scheduler in columns))
            for partitioner in dict.fromkeys(partitioner for partitioner, _ in cells)
        ]
        return table(("partitioner", *columns), rows)

    def _figures(self) -> Iterator[Figure | None]:
        bands = [Band("simulated", self.picture, unphased=self.unphased)]
        if self.heft:
            picture = self.picture._replace(timeline=self.heft.timeline)
            bands.append(Band("HEFT, simulated", picture, unphased=self.unphased))
        yield timeline_figure(*bands)
        yield memory_figure("Memory", bands[:1], by_device=True)

    def __rich__(self) -> RenderableType:
        figures = Figures(self._figures, [draw_timeline(self.picture)])
        parts: list[RenderableType] = [
            plain(self.finding, "bold"),
            summary(self._rows(), self.facts["notes"]),
            "",
            self._devices(),
            "",
            figures,
        ]
        return Group(*parts, *(("", self._comparison()) if self.compared else ()))

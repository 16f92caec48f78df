"""The figures of a page, as the data that its scripts in web/ draw."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.console import RenderableType

from opweave.core.costs import Curve, curve_s
from opweave.core.graph import Graph
from opweave.core.picture import Picture, kind_of
from opweave.core.text import printable
from opweave.simulator.simulate import buffers_by_device, live_bytes

Figure = dict[str, Any]
Points = Mapping[float, float]
_MOST_ROWS, _MOST_LINES = 256, 8


@dataclass(frozen=True)
class Figures:
    """A part of a report that a page draws. The terminal prints its stand-in, and never pays for the figures."""

    make: Callable[[], Iterable[Figure | None]]
    in_terminal: Sequence[RenderableType] = ()

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        yield from self.in_terminal


class Band(NamedTuple):
    """One of the timelines that share a time axis."""

    title: str
    picture: Picture
    critical: Collection[int] | None = None  # By default, the longest path of dependencies.
    unphased: Collection[int] = ()


def timeline_figure(*bands: Band) -> Figure:
    return {"kind": "timeline", "title": "Timeline", "bands": list(map(_band, bands))}


def _band(band: Band) -> Figure:
    graph, timeline, names = band.picture
    critical = band.critical
    if critical is None:
        critical = graph.critical_path(timeline.durations_s) if any(graph.predecessors) else ()
    links, sendings = band.picture.links()
    members: dict[int, list[int]] = defaultdict(list)
    for number, lane in enumerate(timeline.lanes):
        for row in lane:
            members[row].append(number)
    for number, sending in enumerate(sendings, len(graph.ops)):
        members[len(names) + sending.row].append(number)
    start_s = [*timeline.start_s, *(sending.start_s for sending in sendings)]
    end_s = [*timeline.end_s, *(sending.end_s for sending in sendings)]
    kinds = [kind_of(op, has_phase=number not in band.unphased) for number, op in enumerate(graph.ops)]
    names, shown = [*names, *links], sorted(members)
    if len(shown) > _MOST_ROWS:  # A pipeline's last stage sets its pace.
        last = max(row for row in shown if row < len(band.picture.rows))
        shown = sorted({*shown[: _MOST_ROWS - 1], max(last, shown[_MOST_ROWS - 1])})
    return {
        "title": band.title + f" ({_MOST_ROWS} of {len(members):,} rows)" * (len(members) > _MOST_ROWS),
        "rows": [
            {"name": printable(names[row]), "spans": sorted(members[row], key=start_s.__getitem__)} for row in shown
        ],
        "names": [printable(item.name) for item in graph.ops] + [printable(item.name) for item in sendings],
        "phases": kinds + ["transfer"] * len(sendings),
        "threads": [len(lane) for lane in timeline.lanes],
        "bytes": [op.output_bytes for op in graph.ops] + [sending.size_bytes for sending in sendings],
        "starts": _rounded(start_s),
        "ends": _rounded(end_s),
        "critical": list(critical),
    }


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.9g}") for value in values]


def chart(
    title: str,
    axes: tuple[str, str],
    lines: Mapping[str, Points],
    references: Mapping[str, Points] | None = None,
    interval: tuple[Points, Points] | None = None,
) -> Figure | None:
    """`references` are dashed, and do not set the range. Axes named "seconds" or "bytes" get units."""
    series = [(name, "line", points) for name, points in lines.items() if points]
    if not series:
        return None
    series += [(name, "reference", points) for name, points in (references or {}).items() if points]
    series += [(name, "bound", points) for name, points in zip(("low", "high"), interval or (), strict=False)]
    places = sorted({place for _, _, points in series for place in points})
    return {
        "kind": "chart",
        "title": title,
        "axes": axes,
        "places": places,
        "series": [
            {"name": printable(name), "role": role, "values": list(map(own.get, places))} for name, role, own in series
        ],
    }


def memory_figure(title: str, bands: Sequence[Band], by_device: bool = False) -> Figure | None:
    lines: dict[str, list[tuple[float, int]]] = {}
    for name, (graph, timeline, rows), *_ in bands:
        if by_device:
            for row, (held_bytes, buffers) in zip(rows, buffers_by_device(graph, timeline, len(rows)), strict=True):
                lines[row] = live_bytes(buffers, timeline, held_bytes)
        else:
            lines[name] = live_bytes(graph.buffers, timeline, graph.resident_bytes)
    peaks = {name: max(size for _, size in changes) for name, changes in lines.items()}
    fullest = set(sorted((name for name in peaks if peaks[name]), key=lambda name: -peaks[name])[:_MOST_LINES])
    end_s = max(band.picture.timeline.makespan_s for band in bands)
    places = np.unique([end_s, *(at_s for name in fullest for at_s, _ in lines[name])])

    def held(changes: list[tuple[float, int]]) -> Points:
        times_s, sizes = np.array(changes).T
        return dict(zip(_rounded(places), sizes[np.searchsorted(times_s, places, "right") - 1].tolist(), strict=True))

    title += f", on the {_MOST_LINES} fullest devices" * (sum(map(bool, peaks.values())) > _MOST_LINES)
    return chart(title, ("seconds", "bytes"), {name: held(lines[name]) for name in lines if name in fullest})


def thread_figure(graph: Graph, curves: Sequence[Curve]) -> Figure | None:
    counts = sorted({threads for curve in curves for threads in curve})
    if len(counts) < 2:
        return None
    seconds: dict[str, Any] = defaultdict(lambda: np.zeros(len(counts)))
    for op, curve in zip(graph.ops, curves, strict=True):
        if not curve:
            continue
        for name in ("all operators", op.type or "other"):
            seconds[name] += [curve_s(curve, threads) for threads in counts]
    total_s = seconds["all operators"][0]
    lines: dict[str, Points] = {
        f"{name} ({own[0] / total_s:.0%})": dict(zip(counts, (own[0] / own).tolist(), strict=True))
        for name, own in sorted(seconds.items(), key=lambda item: -item[1][0])[:_MOST_LINES]
        if own.all()
    }
    ideal: Points = {threads: threads / counts[0] for threads in counts}
    return chart("Thread scaling, with each type's share of the work", ("threads", "speed-up"), lines, {"ideal": ideal})

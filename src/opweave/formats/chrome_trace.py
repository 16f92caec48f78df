"""Writes timelines in the Chrome trace format, which Perfetto opens: a row per core or device, and rows for links."""

from collections.abc import Sequence
from typing import Any

import msgspec

from opweave.core.picture import Picture, kind_of

TRACE_FORMAT = "opweave-trace"


def encode_trace(pictures: Sequence[Picture], notes: Sequence[str] = (), on_cores: bool = False) -> bytes:
    """Each picture is a process. An operator appears once, on the first core of its lane or on its device."""
    events: list[dict[str, Any]] = []
    for process, picture in enumerate(pictures):
        graph, timeline, names = picture
        events += [_row(process, row, names[row]) for row in sorted({lane[0] for lane in timeline.lanes})]
        events += [
            _span(process, lane[0], op.name, kind_of(op), start_s, end_s)
            | {
                "args": {"type": op.type, "layer": op.layer}
                | ({"threads": len(lane), "cores": lane} if on_cores else {})
            }
            for op, start_s, end_s, lane in zip(
                graph.ops, timeline.start_s, timeline.end_s, timeline.lanes, strict=True
            )
        ]
        links, sendings = picture.links()
        events += [_row(process, row, name) for row, name in enumerate(links, len(names))]
        events += [
            _span(process, len(names) + row, name, "transfer", start_s, end_s) | {"args": {"bytes": size_bytes}}
            for row, name, size_bytes, start_s, end_s in sendings
        ]
    header = {"format": TRACE_FORMAT, "version": 1, "displayTimeUnit": "ms"}
    return msgspec.json.encode(header | ({"metadata": {"notes": notes}} if notes else {}) | {"traceEvents": events})


def _row(process: int, row: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "thread_name", "pid": process, "tid": row, "args": {"name": name}}


def _span(process: int, row: int, name: str, category: str, start_s: float, end_s: float) -> dict[str, Any]:
    times = {"ts": start_s * 1e6, "dur": (end_s - start_s) * 1e6}
    return {"ph": "X", "name": name, "cat": category, "pid": process, "tid": row, **times}

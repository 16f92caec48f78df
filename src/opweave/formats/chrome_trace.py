"""Writes timelines in the Chrome trace format, which Perfetto opens: a row per core or device, and rows for links."""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any

import msgspec

from opweave.core.graph import Graph
from opweave.core.timeline import Timeline, Transfers

TRACE_FORMAT = "opweave-trace"


def encode_trace(
    programs: Sequence[tuple[Graph, Timeline]], devices: Sequence[str] = (), notes: Sequence[str] = ()
) -> bytes:
    """Each program is a process. An operator appears once, on the first core of its lane or on its device."""
    events: list[dict[str, Any]] = []
    for process, (graph, timeline) in enumerate(programs):
        rows = sorted({lane[0] for lane in timeline.lanes})
        events += [_row(process, row, devices[row] if devices else f"core {row}") for row in rows]
        events += [
            _span(process, lane[0], op.name, op.phase, start_s, end_s)
            | {
                "args": {"type": op.type, "layer": op.layer}
                | ({} if devices else {"threads": len(lane), "cores": lane})
            }
            for op, start_s, end_s, lane in zip(
                graph.ops, timeline.start_s, timeline.end_s, timeline.lanes, strict=True
            )
        ]
        if timeline.transfers:
            events += _transfer_events(process, graph, timeline.transfers, devices)
    header = {"format": TRACE_FORMAT, "version": 1, "displayTimeUnit": "ms"}
    return msgspec.json.encode(header | ({"metadata": {"notes": notes}} if notes else {}) | {"traceEvents": events})


def _transfer_events(process: int, graph: Graph, transfers: Transfers, devices: Sequence[str]) -> list[dict[str, Any]]:
    """Spans on one row must not overlap, so a sender gets as many rows as it has transfers at once."""
    events, rows = [], len(devices)
    in_use: list[list[tuple[float, int]]] = [[] for _ in devices]
    entries = sorted(zip(*(column.tolist() for column in transfers), strict=True), key=lambda entry: entry[4])
    for producer, sender, receiver, size_bytes, start_s, end_s in entries:
        if end_s == start_s:
            continue
        if in_use[sender] and in_use[sender][0][0] <= start_s:
            row = heappop(in_use[sender])[1]
        else:
            row, rows = rows, rows + 1
            events.append(_row(process, row, f"sent by {devices[sender]}"))
        heappush(in_use[sender], (end_s, row))
        name = f"{graph.ops[producer].name} to {devices[receiver]}"
        events.append(_span(process, row, name, "transfer", start_s, end_s) | {"args": {"bytes": size_bytes}})
    return events


def _row(process: int, row: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "thread_name", "pid": process, "tid": row, "args": {"name": name}}


def _span(process: int, row: int, name: str, category: str, start_s: float, end_s: float) -> dict[str, Any]:
    times = {"ts": start_s * 1e6, "dur": (end_s - start_s) * 1e6}
    return {"ph": "X", "name": name, "cat": category, "pid": process, "tid": row, **times}

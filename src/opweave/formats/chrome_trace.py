"""Writes timelines in the Chrome trace format, which Perfetto opens: a row per core."""

from collections.abc import Sequence
from typing import Any

import msgspec

from opweave.core.graph import Graph
from opweave.core.timeline import Timeline


def encode_trace(programs: Sequence[tuple[Graph, Timeline]]) -> bytes:
    """Each program is a process. An operator appears once, on the first core of its lane."""
    events: list[dict[str, Any]] = []
    for process, (graph, timeline) in enumerate(programs):
        events += [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": core, "args": {"name": f"core {core}"}}
            for core in sorted({lane[0] for lane in timeline.lanes})
        ]
        events += [
            {
                "ph": "X",
                "name": op.name,
                "cat": op.phase,
                "pid": process,
                "tid": lane[0],
                "ts": start_s * 1e6,
                "dur": (end_s - start_s) * 1e6,
                "args": {"type": op.type, "layer": op.layer, "threads": len(lane), "cores": lane},
            }
            for op, start_s, end_s, lane in zip(
                graph.ops, timeline.start_s, timeline.end_s, timeline.lanes, strict=True
            )
        ]
    return msgspec.json.encode(
        {"format": "opweave-trace", "version": 1, "displayTimeUnit": "ms", "traceEvents": events}
    )

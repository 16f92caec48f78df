"""Writes a placement for Graphviz: a box per device, with the edges that cross devices in red."""

from collections.abc import Sequence

from opweave.core.graph import Graph
from opweave.core.text import printable
from opweave.core.timeline import Timeline
from opweave.core.units import format_seconds

_LONGEST_LABEL = 1000  # Graphviz refuses strings past 16 KB.


def encode_dot(graph: Graph, timeline: Timeline, devices: Sequence[str], caption: Sequence[str]) -> bytes:
    """Nodes are numbered; names appear only as labels."""
    nodes: list[list[str]] = [[] for _ in devices]
    edges = []
    for number, (op, lane) in enumerate(zip(graph.ops, timeline.lanes, strict=True)):
        span = f"{format_seconds(timeline.start_s[number])} to {format_seconds(timeline.end_s[number])}"
        nodes[lane[0]].append(f"    n{number} [label={_label(op.name, span)}];")
        for style, sources in (("solid", op.inputs), ("dashed", op.after)):
            for source in sources:
                colour = "black" if timeline.lanes[source] == lane else "red"
                edges.append(f"  n{source} -> n{number} [style={style}, color={colour}];")
    lines = ["digraph placement {", f"  label={_label(*caption)};", "  node [shape=box];"]
    for number, (device, own) in enumerate(zip(devices, nodes, strict=True)):
        if own:
            lines += [f"  subgraph cluster_{number} {{", f"    label={_label(device)};", *own, "  }"]
    return "\n".join([*lines, *edges, "}\n"]).encode()


def _label(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line)[:_LONGEST_LABEL].translate(escapes) for line in lines) + '"'

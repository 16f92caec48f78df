"""Writes the graph file. A profile is a graph file with measured costs; docs/formats.md lists the fields."""

import msgspec

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.timeline import Timeline
from opweave.formats.records import FileOp, GraphFile, Profile, Source


def encode_profile(graph: Graph, timeline: Timeline, costs: Costs | None, profile: Profile) -> bytes:
    """`seconds` is the time alone on all threads; without `costs`, the time in the latest step."""
    durations_s = timeline.durations_s
    seconds = costs.at(profile.threads) if costs and profile.threads else durations_s
    ops = [
        FileOp(
            name=op.name,
            seconds=seconds[number],
            type=op.type,
            phase=op.phase,
            output_bytes=op.output_bytes,
            layer=op.layer,
            parameter_bytes=op.parameter_bytes,
            memory_bytes=None if op.memory_bytes == op.parameter_bytes else op.memory_bytes,
            colocate=op.colocate,
            inputs=[graph.ops[source].name for source in op.inputs],
            after=[graph.ops[source].name for source in op.after],
            seconds_by_threads=dict(costs.curves[number]) if costs else {len(timeline.lanes[number]): seconds[number]},
        )
        for number, op in enumerate(graph.ops)
    ]
    return msgspec.json.encode(GraphFile(source=Source(kind="profile", times="measured"), profile=profile, ops=ops))

"""Writes the graph file. A profile is a graph file with measured costs; docs/formats.md lists the fields."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.timeline import Sample, Timeline
from opweave.formats.records import FileOp, FileWeight, GraphFile, Profile, Source


def encode_profile(
    graph: Graph,
    timeline: Timeline,
    costs: Costs | None,
    profile: Profile,
    samples: Sequence[Sample] = (),
    notes: Sequence[str] = (),
) -> bytes:
    """`seconds` is the time alone on all threads; without `costs`, the time in the latest step."""
    rank = {name: position for position, name in enumerate(profile.tensors)}
    weights = [
        FileWeight(weight.name, weight.size_bytes, graph.ops[weight.first_use].name, graph.ops[weight.gradient].name)
        for weight in sorted(graph.weights, key=lambda weight: rank.get(weight.name, len(rank)))
        if weight.first_use is not None and weight.gradient is not None
    ]
    profile = replace(profile, weights=weights, calls_s=[sample.call_s for sample in samples])
    samples_s = np.array([sample.durations_s for sample in samples]).reshape(len(samples), len(graph.ops)).T.round(7)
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
            samples_s=samples_s[number].tolist(),
            seconds_by_threads=dict(costs.curves[number]) if costs else {len(timeline.lanes[number]): seconds[number]},
        )
        for number, op in enumerate(graph.ops)
    ]
    source = Source(kind="profile", times="measured", notes=list(notes))
    return msgspec.json.encode(GraphFile(source=source, profile=profile, ops=ops))

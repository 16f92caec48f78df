"""Writes the graph file. A profile is a graph file with measured costs; docs/formats.md lists the fields."""

import msgspec

from opweave.core.costs import Costs
from opweave.core.graph import Graph, Phase
from opweave.core.timeline import Timeline


class Profile(msgspec.Struct, kw_only=True, omit_defaults=True):
    threads: int
    machine: str
    accumulate: int
    batch_size: int | None = None
    between_calls_s: float | None = None
    step_s: float | None = None


class FileOp(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    seconds: float
    type: str
    phase: Phase
    output_bytes: int
    layer: str = ""
    parameter_bytes: int = 0
    inputs: list[str] = []
    after: list[str] = []
    seconds_by_threads: dict[int, float] = {}


class GraphFile(msgspec.Struct, kw_only=True):
    format: str = "opweave-graph"
    version: int = 1
    profile: Profile
    ops: list[FileOp]


def encode_profile(graph: Graph, timeline: Timeline, costs: Costs | None, profile: Profile) -> bytes:
    """`seconds` is the time alone on all threads; without `costs`, the time in the latest step."""
    durations_s = timeline.durations_s
    seconds = costs.at(profile.threads) if costs else durations_s
    ops = [
        FileOp(
            name=op.name,
            seconds=seconds[number],
            type=op.type,
            phase=op.phase,
            output_bytes=op.output_bytes,
            layer=op.layer,
            parameter_bytes=op.parameter_bytes,
            inputs=[graph.ops[source].name for source in op.inputs],
            after=[graph.ops[source].name for source in op.after],
            seconds_by_threads=dict(costs.curves[number]) if costs else {len(timeline.lanes[number]): seconds[number]},
        )
        for number, op in enumerate(graph.ops)
    ]
    return msgspec.json.encode(GraphFile(profile=profile, ops=ops))

"""Turn the executions that TensorFlow recorded into operators. Timelines and RunMetadata hold the same records.

An operator on a GPU is recorded up to three times: its launch, and its kernels in `stream:N` and in `stream:all`.
Its time is that of its kernels, counted once; without kernels it is the time on the host.
"""

import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field

from opweave.core.errors import OpweaveError
from opweave.formats.limits import MAX_OPS
from opweave.formats.records import FileInput, FileOp, GraphFile, Profile, Source
from opweave.formats.tensorflow.nodes import SWITCHES, Output, TfNode, in_order, node_from
from opweave.formats.tensorflow.roles import find_phases, layer_of
from opweave.formats.tensorflow.weights import Weights

_GPU_TRACK = re.compile(r"(.*)/(stream:all|stream:|memcpy)")
_COPY = re.compile(r"memcpy|memset|RecvTensor$|edge_\d+_", re.IGNORECASE)
_RECEIVED = re.compile(r"(/_\d+|_[SG]\d+){1,4}$")  # What partitioning adds to the name of a tensor from another device.
_BODY_NUMBER = re.compile(r"(/(?:body|cond|then|else|branch\d+))/_\d+(?=/)")


def name_in_graph(text: str) -> str:
    """The runtime numbers the bodies that it inlines: its `while/body/_1/add` is the graph's `while/body/add`."""
    return _BODY_NUMBER.sub(r"\1", text)


@dataclass(slots=True)
class Execution:
    track: str  # A device, or one of its streams.
    name: str
    op: str
    start_us: float
    duration_us: float
    inputs: list[str] = field(default_factory=list)


@dataclass(slots=True)
class TfStep:
    executions: list[Execution] = field(default_factory=list)
    output_bytes: dict[Output, int] = field(default_factory=dict)


def read_steps(steps: list[TfStep], kind: str) -> GraphFile:
    nodes: dict[str, TfNode] = {}
    durations_us: list[Counter[str]] = []
    spans_us = []
    kernel_count = 0
    copy_count = 0
    for step in steps:
        on_host, kernels, copies = _sorted_out(step.executions)
        if not on_host and not kernels:
            raise OpweaveError(f"the TensorFlow {kind} records no operators: trace with trace_level=FULL_TRACE")
        for run in on_host + kernels:
            if run.name not in nodes:
                device = run.track.partition("/stream:")[0]
                nodes[run.name] = node_from(run.name, run.op or "unknown", {}, device, run.inputs)
        durations_us.append(Counter({**_totals_us(on_host), **_totals_us(kernels)}))
        timed = on_host + kernels + copies
        spans_us.append(max(run.start_us + run.duration_us for run in timed) - min(run.start_us for run in timed))
        kernel_count, copy_count = kernel_count + len(kernels), copy_count + len(copies)
    if len(nodes) > MAX_OPS:
        raise OpweaveError(f"the TensorFlow {kind} has more than the limit of {MAX_OPS:,} nodes")

    ordered = _connected(nodes)
    phases = find_phases(ordered, set(), Weights(set(), {}, {}))
    sizes = {output: size for step in steps for output, size in step.output_bytes.items() if size > 0}
    ops = []
    for name, node in ordered.items():
        samples_s = [durations[name] / 1e6 for durations in durations_us]
        sources = dict.fromkeys((other, 0 if nodes[other].op in SWITCHES else port) for other, port in node.inputs)
        op = FileOp(
            name=name,
            seconds=statistics.median(samples_s),
            type=node.op,
            phase=phases.get(name),
            layer=layer_of(node),
            inputs=[FileInput(other, sizes.get((other, port), 0)) if port else other for other, port in sources],
            after=list(dict.fromkeys(node.after)),
            output_bytes=sizes.get((name, 0)) or (sizes.get((name, 1), 0) if node.op in SWITCHES else 0),
            ran_on=node.device,
            samples_s=samples_s if len(steps) > 1 else [],
        )
        ops.append(op)

    notes = []
    if copy_count:
        notes.append(f"Copies between devices ({copy_count:,}) are left out, because they depend on the placement.")
    if not sizes:
        notes.append("The trace records no tensor sizes.")
    source = Source(
        kind=f"TensorFlow {kind}",
        times="measured",
        has_data_flow=any(op.inputs for op in ops),
        counts={"nodes": len(ops), "steps": len(steps), "kernels": kernel_count},
        notes=notes,
    )
    return GraphFile(source=source, profile=Profile(step_s=statistics.median(spans_us) / 1e6), ops=ops)


def _sorted_out(executions: list[Execution]) -> tuple[list[Execution], list[Execution], list[Execution]]:
    """What ran on the host, the kernels and the copies, with nothing listed twice."""
    tracks = {track: _GPU_TRACK.match(track) for track in {run.track for run in executions}}
    merged = {match[1] for match in tracks.values() if match and match[2] == "stream:all"}
    has_executor = any(not match and "/host:" not in track for track, match in tracks.items())
    copies = [run for run in executions if (match := tracks[run.track]) and match[2] == "memcpy"]
    copied = {(run.name, run.start_us, run.duration_us) for run in copies}
    on_host: list[Execution] = []
    kernels: list[Execution] = []
    for run in executions:
        if not (run.duration_us >= 0 and math.isfinite(2 * (abs(run.start_us) + run.duration_us))):
            raise OpweaveError(f"node {run.name!r} has the impossible duration {run.duration_us:g} us")
        gpu = tracks[run.track]
        if not run.name or (run.name, run.start_us, run.duration_us) in copied:
            continue
        if gpu is None:
            # `/host:CPU` is the profiler's own view of the threads, and repeats what the executor recorded.
            if run.name == "RecvTensor":
                copies.append(run)
            elif "/host:" not in run.track or not has_executor:
                on_host.append(run)
        elif gpu[2] == "stream:all" or gpu[1] not in merged:
            (copies if _COPY.match(run.name) else kernels).append(run)
    return on_host, kernels, copies


def _totals_us(executions: list[Execution]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for run in executions:
        totals[run.name] = totals.get(run.name, 0) + run.duration_us
    return totals


def _connected(nodes: dict[str, TfNode]) -> dict[str, TfNode]:
    """In order, with only the edges between recorded nodes, and none that closes a cycle."""

    def origin(name: str) -> str:
        return name if name in nodes else _RECEIVED.sub("", name)

    for node in nodes.values():
        node.inputs = [(origin(name), port) for name, port in node.inputs if origin(name) in nodes]
        node.after = [origin(name) for name in node.after if origin(name) in nodes]
    ordered, _ = in_order(nodes.values(), cut_cycles=True)
    return ordered

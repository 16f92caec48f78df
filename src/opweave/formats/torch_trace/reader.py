"""From a trace's bytes to the records of its median step."""

from statistics import median

from opweave.core.errors import OpweaveError
from opweave.core.units import format_number
from opweave.formats.limits import MAX_OPS
from opweave.formats.records import FileOp, GraphFile, Profile, Source
from opweave.formats.torch_trace.events import read_events
from opweave.formats.torch_trace.gradients import add_gradient_sizes
from opweave.formats.torch_trace.overhang import finish_times, fold_overhang
from opweave.formats.torch_trace.step_graph import StepGraph, TraceOp, name_nodes
from opweave.formats.torch_trace.steps import TraceStep, find_steps
from opweave.formats.torch_trace.streams import Streams

_SECOND = 1e9
_REPLAY_TOLERANCE = 0.05


def read_torch_trace(data: bytes) -> GraphFile:
    """`data` is UTF-8 JSON: an object with `traceEvents`, or a bare array of events."""
    trace = read_events(data)
    if not trace.host and not trace.device:
        raise OpweaveError("the trace has no operators or kernels: record at least one step with torch.profiler.")
    streams = Streams(trace)
    steps, step_notes = find_steps(trace, streams)
    step = sorted(steps, key=lambda step: step.length)[(len(steps) - 1) // 2]
    step_length = median(step.length for step in steps)
    graph = StepGraph(step, streams)
    if not graph.nodes:
        raise OpweaveError("no operator in the trace's step takes any time: its events all have a duration of 0.")
    if len(graph.nodes) > MAX_OPS:
        raise OpweaveError(f"a step of the trace has {len(graph.nodes):,} operators, but the limit is {MAX_OPS:,}.")
    samples = _samples(graph, steps, streams)

    notes = trace.notes + step_notes + add_gradient_sizes(graph)
    if moved := fold_overhang(graph):
        notes.append(
            f"The last {format_number(sum(node.length for node in moved) / 1e6)} ms of GPU work overlap the next step, "
            "so they come first in the graph, in place of the previous step's."
        )
    replay = max(finish_times(graph.nodes).values())
    if abs(replay - step_length) > _REPLAY_TOLERANCE * step_length:
        notes.append(
            f"Replaying this step takes {format_number(replay / 1e6, 4)} ms, "
            f"but the median step took {format_number(step_length / 1e6, 4)} ms "
            "on the host: the steps are uneven, the host ran ahead of the GPU, or the trace lacks a dependency."
        )
    counts = {
        "steps": len(steps),
        "kernels": sum(event.kind == "kernel" for event in trace.device),
        "nccl_kernels": sum(work.is_collective for work in streams.by_launch),
        "memcpys": sum(event.kind == "memcpy" for event in trace.device),
        "memsets": sum(event.kind == "memset" for event in trace.device),
    }
    return GraphFile(
        source=Source(kind="PyTorch profiler trace", times="measured", has_data_flow=False, counts=counts, notes=notes),
        profile=Profile(step_s=step_length / _SECOND),
        ops=[_record(node, samples.get(node.name, [])) for node in graph.nodes],
    )


def _samples(graph: StepGraph, steps: list[TraceStep], streams: Streams) -> dict[str, list[float]]:
    """Names `graph`'s nodes, and returns the time in each step of those that every step has."""
    shapes = name_nodes(graph.nodes)
    samples: dict[str, list[float]] = {name: [] for name in shapes}
    for step in steps:
        nodes = graph.nodes if step is graph.step else StepGraph(step, streams).nodes
        step_shapes = shapes if step is graph.step else name_nodes(nodes)
        matched = [node for node in nodes if node.name in samples and step_shapes[node.name] == shapes[node.name]]
        samples = {node.name: samples[node.name] for node in matched}
        for node in matched:
            samples[node.name].append(node.length / _SECOND)
    return samples


def _record(node: TraceOp, samples_s: list[float]) -> FileOp:
    return FileOp(
        name=node.name,
        seconds=node.length / _SECOND,
        type=node.frame.type,
        phase=node.phase,
        layer=node.frame.layer,
        after=[other.name for other in node.after],
        output_bytes=node.output_bytes,
        parameter_bytes=node.parameter_bytes,
        ran_on=node.lane,
        gpu_share=node.work.event.arguments.gpu_share if node.work and node.frame.type == "kernel" else 0,
        samples_s=samples_s,
    )

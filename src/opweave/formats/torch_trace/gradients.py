"""Put each gradient's size on the operator that makes it ready."""

from bisect import bisect_right
from collections import Counter, defaultdict
from operator import attrgetter

from opweave.formats.torch_trace.events import Event
from opweave.formats.torch_trace.host import ACCUMULATE_GRAD, BACKWARD
from opweave.formats.torch_trace.step_graph import StepGraph, TraceOp

_MOST_DISTINCT_PASSES = 64  # Compared with one another; bounds the cost.
_LARGEST_METRIC_BYTES = 64


def add_gradient_sizes(graph: StepGraph) -> list[str]:
    """Returns notes on where the sizes came from, or why there are none."""
    backward = [node for node in graph.nodes if node.phase in BACKWARD]
    if not backward:
        return [
            "The trace has no backward pass, so it gives no gradient sizes: "
            "profile whole training steps, with CPU activity and record_shapes=True."
        ]
    notes = []
    sized = [event for event in graph.step.events if event.arguments.size_bytes]
    gradients = _once_each([event for event in sized if event.name == ACCUMULATE_GRAD], graph)
    if not gradients:
        gradients = _reductions([event for event in sized if event.start >= backward[0].issued], graph)
        notes = ["Gradient sizes are those of the all-reduce messages; record_shapes=True gives them per parameter."]
    if not gradients:
        return ["The trace has no gradient sizes: record it with record_shapes=True."]

    kernels: defaultdict[str, list[TraceOp]] = defaultdict(list)  # By launching thread.
    for node in backward:
        if node.work and node.work.call and node.frame.type != "collective":
            kernels[node.work.call.lane].append(node)
    for event in gradients:
        time = event.end if event.name == ACCUMULATE_GRAD else event.start
        count = bisect_right(kernels[event.lane], time, key=attrgetter("issued"))
        ready = kernels[event.lane][count - 1] if count else graph.host_node(event.lane, time)
        (ready or backward[-1]).parameter_bytes += event.arguments.size_bytes
    return notes


def _once_each(accumulations: list[Event], graph: StepGraph) -> list[Event]:
    """Of several backward passes, leave out those whose parameters another one covers, as under accumulation."""
    forward = [n.issued for n in graph.threads.get(graph.step.main, []) if n.phase == "forward" and n.frame.is_operator]
    passes: defaultdict[int, list[Event]] = defaultdict(list)
    for event in accumulations:
        passes[bisect_right(forward, event.start)].append(event)
    kept: list[Event] = []
    covered: list[Counter[int]] = []
    for events in sorted(passes.values(), key=lambda events: (-len(events), -events[0].start)):
        sizes = Counter(event.arguments.size_bytes for event in events)
        if not any(all(other[size] >= sizes[size] for size in sizes) for other in covered[:_MOST_DISTINCT_PASSES]):
            covered.append(sizes)
            kept += events
    return kept


def _reductions(events: list[Event], graph: StepGraph) -> list[Event]:
    def is_reduction(name: str) -> bool:
        return any(word in name.replace("_", "").lower() for word in ("allreduce", "reducescatter"))

    def is_from_gradient_hook(event: Event) -> bool:
        node = graph.host_node(event.lane, event.start + 1)
        return node is not None and node.phase == "weight_grad"

    events = [event for event in events if event.arguments.size_bytes > _LARGEST_METRIC_BYTES]
    # One message shows as several nested events, so use one kind.
    described = [event for event in events if is_reduction(event.arguments.collective)]
    reductions = described or [event for event in events if is_reduction(event.name)]
    return [event for event in reductions if is_from_gradient_hook(event)] or reductions

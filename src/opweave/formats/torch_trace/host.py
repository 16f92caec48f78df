"""Flatten each thread's nested events into segments that do not overlap, each with a type, phase and layer.

The outermost operator owns everything inside it. Annotations, modules and backward nodes are scopes: they label
the operators inside them, and the time between those operators is "host".
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Container
from operator import attrgetter

import msgspec

from opweave.core.graph import Phase
from opweave.formats.torch_trace.events import Event

MARKER, OPTIMIZER_STEP = "ProfilerStep#", "Optimizer.step#"
ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"
HOST_COLLECTIVES = ("gloo:", "mpi:", "ucc:")  # These communicate on the host; the rest only enqueue.
BACKWARD: tuple[Phase, ...] = ("input_grad", "weight_grad")
_COLLECTIVES = (*HOST_COLLECTIVES, "c10d::", "_c10d_functional::", "nccl:", "record_param_comms")
_ENGINE, _MODULE = "autograd::engine::evaluate_function: ", "nn.Module: "
_BACKWARD_NODE = re.compile(r"(?:torch::autograd::)?(?:[A-Z_]\w*Backwards?\d*|GraphRoot|CopySlices)")
_start = attrgetter("start")


class HostActivity(msgspec.Struct, gc=False, eq=False):
    """What a stretch of a thread's time is spent on."""

    label: str = "host"
    type: str = "host"
    phase: Phase | None = None
    layer: str = ""
    is_operator: bool = False
    size_bytes: int = 0  # Of a collective's message.


class HostSegment(msgspec.Struct, gc=False, eq=False):
    start: int
    end: int
    frame: HostActivity
    phase: Phase | None = None  # The frame's, or else what its place in the step implies.

    @property
    def is_untraced(self) -> bool:
        return self.frame.type == "host"


def flatten(
    events: list[Event], start: int, end: int, main: str, calls: Container[Event]
) -> dict[str, list[HostSegment]]:
    """Segments that cover `start` to `end` on each thread. Of the runtime's calls, only `calls` are kept."""
    events = _without_closures([event for event in events if event.kind != "call" or event in calls])
    labeller = _Labeller(events)
    threads = {main: _Thread(start, end)} if main else {}
    for event in events:
        thread = threads.get(event.lane) or threads.setdefault(event.lane, _Thread(start, end))
        thread.close_before(event)
        thread.stack.append((event.end, labeller.frame(event, thread.stack[-1][1])))
    for thread in threads.values():
        thread.run_until(end)
    lanes = {lane: thread.segments for lane, thread in threads.items()}
    _complete_phases(lanes)
    return lanes


def is_backward_node(name: str) -> bool:
    return name.startswith(_ENGINE) or name == ACCUMULATE_GRAD or bool(_BACKWARD_NODE.fullmatch(name))


def _without_closures(events: list[Event]) -> list[Event]:
    """An optimizer given a closure, as in Lightning, spans forward and backward: its update is what follows them."""
    node_ends = sorted(event.end for event in events if event.kind == "operator" and is_backward_node(event.name))
    trimmed = []
    for event in events:
        count = bisect_right(node_ends, event.end) if event.name.startswith(OPTIMIZER_STEP) else 0
        has_closure = count > 0 and node_ends[count - 1] > event.start
        trimmed.append(msgspec.structs.replace(event, start=node_ends[count - 1]) if has_closure else event)
    return sorted(trimmed, key=lambda event: (event.start, -event.end))


class _Thread:
    def __init__(self, start: int, end: int) -> None:
        self.now, self.end = start, end
        self.stack = [(end, HostActivity())]
        self.segments: list[HostSegment] = []

    def close_before(self, event: Event) -> None:
        self.run_until(event.start)
        # An event that lies mostly beyond the open one follows it: they overlap only through rounding.
        while len(self.stack) > 1 and 2 * self.stack[-1][0] < event.start + event.end:
            self.stack.pop()

    def run_until(self, time: int) -> None:
        while len(self.stack) > 1 and self.stack[-1][0] <= time:
            self._spend(*self.stack.pop())
        self._spend(time, self.stack[-1][1])

    def _spend(self, until: int, frame: HostActivity) -> None:
        until = min(until, self.end)
        if until <= self.now:
            return
        last = self.segments[-1] if self.segments else None
        if last and (last.frame is frame or (last.is_untraced and frame.type == "host" and last.phase == frame.phase)):
            last.end = until
        else:
            self.segments.append(HostSegment(self.now, until, frame, frame.phase))
        self.now = until


class _Labeller:
    def __init__(self, events: list[Event]) -> None:
        self.has_namespaces = any(event.name.startswith("aten::") for event in events)
        self.parents: set[Event] = set()
        self.creators: set[Event] = set()  # Forward operators that made a backward node.
        previous: dict[str, Event] = {}
        latest: dict[int, Event] = {}  # Operators that make no node repeat the next one's number, so the last counts.
        for event in events:
            if (before := previous.get(event.lane)) and event.start + event.end < 2 * before.end:
                self.parents.add(before)
            previous[event.lane] = event
            if (sequence := event.arguments.sequence) is not None:
                if not is_backward_node(event.name):
                    latest[sequence] = event
                elif sequence in latest:
                    self.creators.add(latest.pop(sequence))
        self.layers: dict[int | None, str] = {}  # By sequence number.
        self.layer_counts: Counter[str] = Counter()
        self.backward_layer: dict[str, str] = {}  # Of each thread's latest node, whose gradients accumulate next.

    def frame(self, event: Event, outer: HostActivity) -> HostActivity:
        frame = outer if outer.is_operator and not self._interrupts(event, outer) else self._open(event, outer)
        if frame.type == "collective" and event.kind != "call":
            frame.size_bytes = frame.size_bytes or event.arguments.size_bytes
        if event in self.creators:
            if not frame.layer:
                frame.layer = f"{frame.label}_{self.layer_counts[frame.label]}"
                self.layer_counts[frame.label] += 1
            self.layers[event.arguments.sequence] = frame.layer
        return frame

    @staticmethod
    def _interrupts(event: Event, outer: HostActivity) -> bool:
        """Whether `event` matters too much to vanish in an operator, as under a namespaced annotation."""
        if outer.type == "collective":
            return False
        if event.name == ACCUMULATE_GRAD or event.name.startswith((_ENGINE, OPTIMIZER_STEP)):
            return True
        return event.name.startswith(_COLLECTIVES)

    def _open(self, event: Event, outer: HostActivity) -> HostActivity:
        name = event.name
        phase = outer.phase
        layer = outer.layer
        if name.startswith(_COLLECTIVES):
            return HostActivity(name, "collective", phase, layer, is_operator=True)
        if name.startswith(("enumerate(DataLoader)#", "enumerate(DataPipe)#")):
            return HostActivity("data_loading", "data_loading", is_operator=True)
        if name.startswith(_MODULE):
            return HostActivity(phase=phase, layer=name.removeprefix(_MODULE))
        if name.startswith((OPTIMIZER_STEP, "Optimizer.zero_grad#")):
            return HostActivity(phase="update")
        if name.endswith(ACCUMULATE_GRAD):
            layer = self.backward_layer.get(event.lane, "")
            if name == ACCUMULATE_GRAD:
                return HostActivity("AccumulateGrad", "AccumulateGrad", "weight_grad", layer, is_operator=True)
            return HostActivity(phase="weight_grad", layer=layer)
        if event.kind == "operator" and is_backward_node(name):
            phase, layer = "input_grad", self.layers.get(event.arguments.sequence, layer)
            self.backward_layer[event.lane] = layer
            if event in self.parents or name.startswith(_ENGINE):
                return HostActivity(phase=phase, layer=layer)
        elif "reducer::" in name:  # DistributedDataParallel copies gradients to and from its buckets.
            phase = "weight_grad"
        label = name.removeprefix("aten::") or "unnamed"
        if event.kind == "annotation":
            return HostActivity(phase=phase, layer=layer)
        # Before 2022 annotations were operators too, and before that operators had no namespace.
        if event not in self.parents or "::" in name or (not self.has_namespaces and name.islower()):
            return HostActivity(label, label, phase, layer, is_operator=True)
        if name.startswith(("Compiled", "triton_")):  # Generated code runs between the operators inside.
            return HostActivity(label, label, phase, layer)
        return HostActivity(phase=phase, layer=layer)


def _complete_phases(lanes: dict[str, list[HostSegment]]) -> None:
    """Outside any scope: forward until a backward pass, then update until the optimizer (clipping, say)."""
    everything = [segment for segments in lanes.values() for segment in segments]
    landmarks = sorted((segment for segment in everything if segment.phase), key=_start)
    last_backward = max((segment.start for segment in landmarks if segment.phase in BACKWARD), default=None)
    unlabelled = [
        (segment, bisect_right(landmarks, segment.start, key=_start))
        for segment in everything
        if not segment.phase and not segment.frame.label.startswith(("data_loading", *HOST_COLLECTIVES))
    ]
    # Between two backward nodes lies either the engine's own work or the forward pass of another micro-batch.
    forward_stretches = {count for segment, count in unlabelled if segment.frame.layer}
    for segment, count in unlabelled:
        follows_backward = count > 0 and landmarks[count - 1].phase in BACKWARD
        upcoming = landmarks[count] if count < len(landmarks) else None
        if follows_backward and upcoming and upcoming.phase in BACKWARD and count not in forward_stretches:
            segment.phase = "weight_grad" if "reducer::" in upcoming.frame.label else "input_grad"
        elif last_backward is None or segment.start < last_backward:
            segment.phase = "forward"
        elif follows_backward and upcoming:
            segment.phase = "update"

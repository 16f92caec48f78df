"""Build one step's operators and edges.

A host segment is cut wherever it waits or something else starts from it, so that edges join whole operators.
Nodes are ordered by the host's clock alone, device work by its launch, and edges only point back in that order:
the graph is acyclic however far the device's clock is off.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from itertools import pairwise
from operator import attrgetter
from statistics import median

import msgspec

from opweave.core.graph import Phase
from opweave.formats.torch_trace.events import MICROSECOND
from opweave.formats.torch_trace.host import BACKWARD, HOST_COLLECTIVES, HostActivity, HostSegment, flatten
from opweave.formats.torch_trace.steps import TraceStep
from opweave.formats.torch_trace.streams import Streams, Work
from opweave.formats.torch_trace.waits import Moment, Wait, add_hand_offs, is_synchronisation, waits_for_devices

_SHORT_TAIL = 200 * MICROSECOND  # An operator that ends this soon after its last launch is not cut there.
_LONGEST_DISPATCH = 5 * MICROSECOND
_KERNEL_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")
_WEIGHT_GRADIENT = re.compile(r"wgrad|_wrw|bwd_?weight|bwd_?filter|grad_?weight|GammaBeta", re.IGNORECASE)
_issued = attrgetter("issued")


class TraceOp(msgspec.Struct, gc=False, eq=False):
    lane: str
    issued: int  # On the host's clock: when it started, or was launched.
    end: int
    length: int
    frame: HostActivity
    phase: Phase | None
    work: Work | None = None  # None on the host.
    after: list["TraceOp"] = []
    name: str = ""
    output_bytes: int = 0
    parameter_bytes: int = 0


class StepGraph:
    def __init__(self, step: TraceStep, streams: Streams) -> None:
        self.step = step
        self.threads: dict[str, list[TraceOp]] = {}
        self.queues: defaultdict[str, list[TraceOp]] = defaultdict(list)
        self.backlog_waits: list[tuple[TraceOp, str]] = []  # Who waited for an earlier step's work, on which stream.
        works = streams.launched_between(step.start - (not step.main), step.end)
        calls = [e for e in step.events if e.kind == "call" and (e in streams.work_of or is_synchronisation(e))]
        lanes = flatten(step.events, step.start, step.host_end or step.end, step.main, set(calls))
        waits = waits_for_devices([event for event in step.events if event.kind == "call"], streams)
        add_hand_offs(lanes, step.main, {work.call.lane for work in works if work.call}, waits)

        launches: defaultdict[str, list[int]] = defaultdict(list)
        for work in works:
            launches[self._launcher(work)].append(work.launched)
        cuts: defaultdict[str, list[int]] = defaultdict(list)
        for cause in (cause for each in waits.values() for wait in each for cause in wait.causes):
            if isinstance(cause, Moment):
                cuts[cause.lane].append(cause.time)
        for lane, segments in lanes.items():
            self.threads[lane] = _cut(lane, segments, launches[lane], cuts[lane], waits[lane])
        node_of = self._add_device_work(works)
        for lane, nodes in self.threads.items():
            for wait in waits[lane]:
                self._link_wait(nodes, wait, node_of)

        everything = [node for nodes in (*self.threads.values(), *self.queues.values()) for node in nodes]
        self.nodes = sorted(everything, key=lambda n: (n.issued, not n.work, n.work.event.start if n.work else 0))
        self._end_forward_phase()
        self._link_updates_to_collectives()
        self._size_collectives()
        seen: set[TraceOp] = set()
        for node in self.nodes:
            node.after = [other for other in dict.fromkeys(node.after) if other in seen]
            seen.add(node)

    def host_node(self, lane: str, time: int) -> TraceOp | None:
        """The last node that a thread began before `time`."""
        nodes = self.threads.get(lane, [])
        count = bisect_left(nodes, time, key=_issued)
        return nodes[count - 1] if count else None

    def _launcher(self, work: Work) -> str:
        return work.call.lane if work.call else self.step.main

    def _add_device_work(self, works: list[Work]) -> dict[Work, TraceOp]:
        node_of: dict[Work, TraceOp] = {}
        dispatch, queued = _dispatch_delay(works, self.step.length)
        for work in works:
            event, queue = work.event, self.queues[work.event.lane]
            launcher = self.host_node(self._launcher(work), work.launched)
            phase, layer = (launcher.phase, launcher.frame.layer) if launcher else (None, "")
            if phase == "input_grad" and _WEIGHT_GRADIENT.search(event.name):
                phase = "weight_grad"
            label = _KERNEL_NOISE.sub("", event.name)[:100].strip() or event.kind
            frame = HostActivity(label, "collective" if work.is_collective else event.kind, layer=layer)
            if work.is_collective:
                frame.size_bytes = event.arguments.size_bytes or (launcher.frame.size_bytes if launcher else 0)
            if work in queued:
                delay = HostActivity("dispatch", "dispatch", layer=layer)
                queue.append(TraceOp(event.lane, work.launched, event.start, dispatch, delay, phase, work, queue[-1:]))
            after = queue[-1:] + ([launcher] if launcher else [])
            node_of[work] = TraceOp(
                event.lane, work.launched, event.end, event.end - event.start, frame, phase, work, after
            )
            queue.append(node_of[work])
        for work, node in node_of.items():
            node.after += [node_of[other] for other in work.awaited if other in node_of]
        return node_of

    def _link_wait(self, nodes: list[TraceOp], wait: Wait, node_of: dict[Work, TraceOp]) -> None:
        position = bisect_left(nodes, wait.end, key=_issued)
        if position == len(nodes):
            return
        waiter = nodes[position]
        for cause in wait.causes:
            source = self.host_node(cause.lane, cause.time) if isinstance(cause, Moment) else node_of.get(cause)
            if source:
                waiter.after.append(source)
            elif isinstance(cause, Work) and wait.drains:
                self.backlog_waits.append((waiter, cause.event.lane))

    def _end_forward_phase(self) -> None:
        """The segment that calls backward() begins in the forward pass, but what remains of it afterwards does not."""
        last_backward = max((node.issued for node in self.nodes if node.phase in BACKWARD), default=self.step.end)
        for node in self.nodes:
            if node.phase == "forward" and node.issued > last_backward:
                node.phase = None

    def _link_updates_to_collectives(self) -> None:
        """An update needs the reduced gradients, even where they came early enough for no wait to show."""
        unclaimed: dict[bool, dict[str, TraceOp]] = {False: {}, True: {}}  # On the host, and on devices.
        for node in self.nodes:
            collectives = unclaimed[node.work is not None]
            if _communicates(node):
                collectives[node.lane] = node
            elif node.phase == "update" and collectives:
                node.after += [other for other in collectives.values() if other.end <= node.end - node.length]
                if node.work or not any(other.end > node.issued for other in collectives.values()):
                    collectives.clear()

    def _size_collectives(self) -> None:
        """Each message counts once: on the node that sends it, or in a trace without those, on the request."""
        senders = [node for node in self.nodes if _communicates(node)]
        for frame, node in {node.frame: node for node in senders or self.nodes}.items():
            node.output_bytes = frame.size_bytes


def name_nodes(nodes: list[TraceOp]) -> dict[str, tuple[int, int]]:
    """Name nodes alike in every step, as `conv2d#3` and its later part `conv2d#3/2`.

    Returns for each name the size of its family and its number of parts: where those agree, steps can be matched.
    """
    counts: Counter[str] = Counter()
    parts: Counter[str] = Counter()
    stems: dict[HostActivity, tuple[str, str]] = {}
    latest: dict[str, tuple[str, str]] = {}
    origins = []
    for node in nodes:
        if node.frame.type == "host":
            family, stem = latest.get(node.lane, ("", "start"))
            stem = f"host after {stem}"
        else:
            if node.frame not in stems:
                family = node.frame.label.replace("#", " ").replace("host after ", "host_after ")
                counts[family] += 1
                stems[node.frame] = family, f"{family}#{counts[family]}"
            family, stem = latest[node.lane] = stems[node.frame]
        parts[stem] += 1
        node.name = stem if parts[stem] == 1 else f"{stem}/{parts[stem]}"
        origins.append((node.name, family, stem))
    return {name: (counts[family], parts[stem]) for name, family, stem in origins}


def _communicates(node: TraceOp) -> bool:
    return node.frame.type == "collective" and (bool(node.work) or node.frame.label.startswith(HOST_COLLECTIVES))


def _cut(
    lane: str, segments: list[HostSegment], launches: list[int], cuts: list[int], waits: list[Wait]
) -> list[TraceOp]:
    cuts = sorted(cuts + [time for wait in waits for time in (wait.start, wait.end)])
    wait_starts, wait_ends = sorted(wait.start for wait in waits), sorted(wait.end for wait in waits)
    nodes: list[TraceOp] = []
    for segment in segments:
        start, end = segment.start, segment.end
        inner = launches[bisect_right(launches, start) : bisect_right(launches, end)]
        if inner and end - inner[-1] < _SHORT_TAIL:
            inner.pop()
        times = {start, end, *inner, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)]}
        for begin, until in pairwise(sorted(times)):
            if bisect_right(wait_starts, begin) == bisect_right(wait_ends, begin):
                nodes.append(TraceOp(lane, begin, until, until - begin, segment.frame, segment.phase, None, nodes[-1:]))
    if segments and wait_ends and (not nodes or nodes[-1].issued < wait_ends[-1]):  # The thread ends in a wait.
        nodes.append(TraceOp(lane, wait_ends[-1], wait_ends[-1], 0, HostActivity(), None, None, nodes[-1:]))
    return nodes


def _dispatch_delay(works: list[Work], step_length: int) -> tuple[int, set[Work]]:
    """A device pauses for a microsecond or so between queued kernels, which counts where kernels are tiny."""
    gaps: dict[Work, int] = {}
    free_at: dict[str, int] = {}
    for work in works:
        free = free_at.get(work.event.lane)
        if free is not None and work.launched <= free <= work.event.start <= free + _LONGEST_DISPATCH:
            gaps[work] = work.event.start - free
        free_at[work.event.lane] = work.event.end
    delay = int(median(gaps.values())) if gaps else 0
    return delay, set(gaps) if delay * len(gaps) > 0.02 * step_length else set()

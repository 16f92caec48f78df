"""Find the steps: between markers, else between optimizer steps, else the whole trace."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from operator import attrgetter
from statistics import median

import msgspec

from opweave.formats.torch_trace.events import Event, Trace
from opweave.formats.torch_trace.host import HOST_COLLECTIVES, MARKER, OPTIMIZER_STEP
from opweave.formats.torch_trace.streams import Streams

_ADVICE = "Pass a schedule to the profiler and call its step() to mark them."


class TraceStep(msgspec.Struct, eq=False):
    start: int
    end: int
    main: str  # The thread that runs the training loop.
    events: list[Event]  # The host events that start in it.
    host_end: int | None = None  # If the host was done before `end`.

    @property
    def length(self) -> int:
        return self.end - self.start


def find_steps(trace: Trace, streams: Streams) -> tuple[list[TraceStep], list[str]]:
    """The complete steps, at least one, and notes on how they were found."""
    events = [event for event in trace.host if not event.name.startswith(MARKER)]

    def step(start: int, end: int, main: str) -> TraceStep:
        low, high = (bisect_left(events, time, key=attrgetter("start")) for time in (start, end))
        return TraceStep(start, end, main, events[low:high])

    if markers := _outermost([e for e in trace.host if e.name.startswith(MARKER) and e.end > e.start]):
        steps = [step(marker.start, marker.end, marker.lane) for marker in markers]
        if len(steps) > 1 and _was_cut_short(steps[-1], steps[:-1]):
            return steps[:-1], [f"The last step, {markers[-1].name}, is incomplete and is left out."]
        return steps, []

    if updates := _repeated_updates(events):
        main = updates[0].lane
        steps = [step(before.end, update.end, main) for before, update in pairwise(updates)]
        first = step(events[0].start, updates[0].end, main)
        if len(first.events) >= 0.9 * min(len(other.events) for other in steps):
            steps.insert(0, first)
        return steps, [f"The trace has no step markers, so a step ends with each {updates[0].name}. {_ADVICE}"]

    everything = (events + [work.event for work in streams.by_launch]) or trace.host
    start = min(event.start for event in everything)
    whole = TraceStep(start, max(event.end for event in everything), _longest_lived_thread(events), events)
    whole.host_end = max((event.end for event in events), default=None)
    return [whole], [f"The trace has no step markers, so all of it counts as one step. {_ADVICE}"]


def _outermost(spans: list[Event]) -> list[Event]:
    kept: list[Event] = []
    for span in spans:
        if not kept or span.start + span.end > 2 * kept[-1].end:  # Rounding lets neighbours overlap a little.
            kept.append(span)
    return kept


def _was_cut_short(last: TraceStep, others: list[TraceStep]) -> bool:
    def updates(step: TraceStep) -> bool:
        return any(event.name.startswith(OPTIMIZER_STEP) for event in step.events)

    if updates(last):
        return False
    is_sparse = 2 * len(last.events) < min(len(other.events) for other in others)
    is_brief = 2 * last.length < median(other.length for other in others)
    is_empty = not any(event.kind == "operator" for event in last.events)
    return (is_sparse and (is_brief or is_empty)) or all(map(updates, others))


def _repeated_updates(events: list[Event]) -> list[Event]:
    """Of several optimizers, the one that steps least often and last closes a step."""
    by_name: defaultdict[str, list[Event]] = defaultdict(list)
    for event in _outermost([e for e in events if e.name.startswith(OPTIMIZER_STEP) and e.end > e.start]):
        by_name[event.name].append(event)
    repeated = [spans for spans in by_name.values() if len(spans) > 1]
    return min(repeated, key=lambda spans: (len(spans), -spans[-1].end), default=[])


def _longest_lived_thread(events: list[Event]) -> str:
    spans: dict[str, tuple[int, int]] = {}
    for event in events:
        if not event.name.startswith(HOST_COLLECTIVES) and "Query" not in event.name:  # Not NCCL's watchdog.
            start, end = spans.get(event.lane, (event.start, event.end))
            spans[event.lane] = start, max(end, event.end)
    return max(spans, key=lambda lane: spans[lane][1] - spans[lane][0], default="")

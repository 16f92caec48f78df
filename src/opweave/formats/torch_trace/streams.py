"""Join device work to the calls that launched it, and find which work waited for another stream."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import attrgetter

import msgspec

from opweave.formats.torch_trace.events import MICROSECOND, Event, Trace

CLOCK_SLACK = 20 * MICROSECOND  # How far the host's and the device's clocks may disagree.
_WAKE_UP = 100 * MICROSECOND  # Work that starts this soon after its cause is taken to have waited for it.
_COLLECTIVE = re.compile(r"(?:void )?(?:nccl|rccl|msccl)", re.IGNORECASE)
_launch_time = attrgetter("launched")


class Work(msgspec.Struct, gc=False, eq=False):
    """A kernel, copy or fill."""

    event: Event
    call: Event | None
    launched: int  # When the host handed it over; never decreases along a stream.
    is_collective: bool
    blocks_caller: bool = False
    awaited: list["Work"] = []  # On other streams.


class Streams:
    def __init__(self, trace: Trace) -> None:
        self.syncs = trace.syncs
        self.calls = {e.arguments.correlation: e for e in trace.host if e.kind == "call"}
        self.calls.pop(None, None)
        lanes: defaultdict[str, list[Work]] = defaultdict(list)
        for event in sorted(trace.device, key=attrgetter("start")):
            call = self.calls.get(event.arguments.correlation)
            if call and event.start == 0 and call.start > 10**9:  # The profiler lost its timestamps.
                continue
            is_collective = event.kind == "kernel" and bool(_COLLECTIVE.match(event.name))
            lanes[event.lane].append(Work(event, call, event.start, is_collective))
        self.lanes = dict(lanes)
        for queue in self.lanes.values():
            _date_launches(queue)
        works = [work for queue in self.lanes.values() for work in queue]
        self.by_launch = sorted(works, key=lambda work: (work.launched, work.event.start))
        self.by_end = sorted(works, key=lambda work: work.event.end)
        self.work_of = {work.call: work for work in self.by_launch if work.call}
        self._link_recorded_waits()
        self._link_evident_waits()

    def launched_between(self, start: int, end: int) -> list[Work]:
        low, high = (bisect_right(self.by_launch, time, key=_launch_time) for time in (start, end))
        return self.by_launch[low:high]

    def last_launched(self, lane: str, time: int) -> Work | None:
        queue = self.lanes.get(lane, [])
        count = bisect_right(queue, time, key=_launch_time)
        return queue[count - 1] if count else None

    def last_finished(self, time: int) -> Work | None:
        count = self._finished(time)
        return self.by_end[count - 1] if count else None

    def pending(self, time: int) -> int:
        return bisect_right(self.by_launch, time, key=_launch_time) - self._finished(time)

    def recorded_work(self, sync: Event) -> Work | None:
        """The work whose end fires the event that `sync` waited for, where the trace says so."""
        record = self.calls.get(sync.arguments.awaited_record)
        device = sync.lane.partition(" stream ")[0]
        return self.last_launched(f"{device} stream {sync.arguments.awaited_stream}", record.start) if record else None

    def _finished(self, time: int) -> int:
        return bisect_right(self.by_end, time, key=lambda work: work.event.end)

    def _link_recorded_waits(self) -> None:
        for correlation, sync in self.syncs.items():
            call, source = self.calls.get(correlation), self.recorded_work(sync)
            if sync.name == "Stream Wait Event" and call and source:
                queue = self.lanes.get(sync.lane, [])
                position = bisect_left(queue, call.end, key=_launch_time)
                if position < len(queue):
                    queue[position].awaited.append(source)

    def _link_evident_waits(self) -> None:
        """Most traces do not say which stream an event wait was for, so read it from what happened."""
        free_at: dict[str, int] = {}
        last_computed: dict[str, Work] = {}  # By launching thread.
        for work in self.by_launch:
            start, thread = work.event.start, work.call.lane if work.call else ""
            ready = max(work.launched, free_at.get(work.event.lane, work.launched))
            free_at[work.event.lane] = work.event.end
            cause = self.last_finished(start) if start > ready + CLOCK_SLACK else None
            if cause and cause.event.end > max(ready, start - _WAKE_UP):
                work.awaited.append(cause)
            if not work.is_collective:
                last_computed[thread] = work
            elif (producer := last_computed.get(thread)) and producer.event.end <= start + CLOCK_SLACK:
                work.awaited.append(producer)  # A collective always waits for its caller's stream.


def _date_launches(queue: list[Work]) -> None:
    stream_free = None
    for work in queue:
        if call := work.call:
            work.blocks_caller = _is_blocking_copy(work.event, call)
            work.launched = call.end
            if work.blocks_caller:  # On an idle stream, the time until the copy starts is the host's own staging.
                was_idle = stream_free is None or stream_free <= call.start
                work.launched = max(call.start, work.event.start) if was_idle else call.start
        stream_free = work.event.end
    # Work without a call was launched no later than what followed it; so was work from a racing thread.
    for position in range(len(queue) - 2, -1, -1):
        queue[position].launched = min(queue[position].launched, queue[position + 1].launched)


def _is_blocking_copy(copy: Event, call: Event) -> bool:
    may_block = "Async" not in call.name or "Pageable" in copy.name
    return copy.kind == "memcpy" and may_block and (copy.start + copy.end) // 2 < call.end

"""Find when a host thread was waiting rather than working, and for what. These times become edges."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from operator import attrgetter
from statistics import median

import msgspec

from opweave.formats.torch_trace.events import MICROSECOND, Event
from opweave.formats.torch_trace.host import BACKWARD, HOST_COLLECTIVES, HostSegment
from opweave.formats.torch_trace.streams import CLOCK_SLACK, Streams, Work

_FULL_QUEUE = 500  # A launch blocks once about a thousand are pending.
_ORDINARY_LAUNCH = 10 * MICROSECOND
_THREAD_WAKE_UP = 1000 * MICROSECOND
_start = attrgetter("start")


class Moment(msgspec.Struct, frozen=True, gc=False):
    """Everything that a thread had done by some time."""

    lane: str
    time: int


class Wait(msgspec.Struct, gc=False):
    """The thread did nothing from `start` to `end`, and what it did next followed `causes`."""

    start: int
    end: int
    causes: list[Work | Moment]
    drains: bool = True  # False if it waited only for room in the launch queue.


Waits = defaultdict[str, list[Wait]]


def is_synchronisation(call: Event) -> bool:
    return "Synchronize" in call.name or call.name in ("cudaFree", "hipFree")


def waits_for_devices(calls: list[Event], streams: Streams) -> Waits:
    waits: Waits = defaultdict(list)
    launches = [call for call in calls if call in streams.work_of]
    unhindered = [call.end - call.start for call in launches if streams.pending(call.start) < _FULL_QUEUE]
    launch_length = int(median(unhindered)) if unhindered else _ORDINARY_LAUNCH
    current_stream: dict[str, str] = {}
    for call in calls:
        work = streams.work_of.get(call)
        if work and not work.is_collective:
            current_stream[call.lane] = work.event.lane
        if work and work.blocks_caller:
            start = max(call.start, work.launched)
            waits[call.lane].append(Wait(start, max(start, min(call.end, work.event.end)), [work]))
        elif is_synchronisation(call):
            if awaited := _synchronised_work(call, current_stream.get(call.lane, ""), streams):
                done = max(call.start, *(work.event.end for work in awaited))
                waits[call.lane].append(Wait(call.start, min(call.end, done), [*awaited]))
        elif call.end - call.start > 2 * launch_length and streams.pending(call.start) >= _FULL_QUEUE:
            freed = streams.last_finished(call.end)
            if freed and freed.event.end > call.start:
                waits[call.lane].append(Wait(call.start, call.end - launch_length, [freed], drains=False))
    return waits


def _synchronised_work(call: Event, current_stream: str, streams: Streams) -> list[Work]:
    sync = streams.syncs.get(call.arguments.correlation) if call.arguments.correlation is not None else None
    if sync and (recorded := streams.recorded_work(sync)):
        return [recorded]
    if "Stream" in call.name and sync:
        last = streams.last_launched(sync.lane, call.start)
        return [last] if last else []
    if "Event" in call.name:
        lanes = []
    elif "Stream" in call.name:
        lanes = [current_stream]
    else:
        lanes = list(streams.lanes)
    candidates = [streams.last_launched(lane, call.start) for lane in lanes]
    # Whatever the call names, work that finished as it returned is what held it up.
    latest = streams.last_finished(call.end)
    if latest and latest.event.end > call.start and latest.launched <= call.start:
        candidates.append(latest)
    slack = max(CLOCK_SLACK, (call.end - call.start) // 10)
    return [work for work in candidates if work and work.event.end <= call.end + slack]


def add_hand_offs(lanes: dict[str, list[HostSegment]], main: str, launchers: set[str], waits: Waits) -> None:
    """Add the waits between threads, and remove the idle time of all but the main one from `lanes`."""
    main_segments = lanes.get(main, [])
    main_starts = [segment.start for segment in main_segments if not segment.is_untraced]
    collectives: list[tuple[str, HostSegment]] = []
    computing = [main] if main in lanes else []
    for lane, segments in lanes.items():
        if lane == main:
            continue
        computes = lane in launchers or any(s.frame.phase in BACKWARD or s.frame.layer for s in segments)
        bursts = _bursts(segments, main_starts if computes else None)
        lanes[lane] = [segment for burst in bursts for segment in burst]
        computing += [lane] * computes
        for burst in bursts:
            start, end = burst[0].start, burst[-1].end
            if burst[0].frame.label.startswith(HOST_COLLECTIVES):
                collectives.append((lane, burst[0]))
                continue
            waits[lane].append(Wait(start, start, [Moment(main, start)]))
            caller = _segment_at(main_segments, start)
            if computes and caller and end <= caller.end and _stands_still(caller, burst):
                waits[main].append(Wait(start, end, [Moment(lane, end)]))
    _add_collectives(sorted(collectives, key=lambda pair: pair[1].start), lanes, computing, waits)


def _stands_still(caller: HostSegment, burst: list[HostSegment]) -> bool:
    # In old traces an annotation around backward() looks like one long operator.
    return caller.is_untraced or (burst[0].phase in BACKWARD and caller.phase not in BACKWARD)


def _bursts(segments: list[HostSegment], main_starts: list[int] | None) -> list[list[HostSegment]]:
    """Runs of work. A gap belongs to a run only on a thread that computes while the main thread stands still."""
    bursts: list[list[HostSegment]] = []
    gap: list[HostSegment] = []
    for segment in segments:
        if segment.is_untraced:
            gap.append(segment)
            continue
        if bursts and main_starts is not None and not _any_between(main_starts, bursts[-1][-1].end, segment.start):
            bursts[-1] += [*gap, segment]
        else:
            bursts.append([segment])
        gap = []
    return bursts


def _add_collectives(
    collectives: list[tuple[str, HostSegment]], lanes: dict[str, list[HostSegment]], computing: list[str], waits: Waits
) -> None:
    requests = sorted(
        (segment.end, lane) for lane in computing for segment in lanes[lane] if segment.frame.label.startswith("c10d::")
    )
    finished = sorted((segment.end, lane) for lane, segment in collectives)
    unqueued: list[int] = []  # When a collective began at once: its caller was still at work until then.
    for position, (lane, collective) in enumerate(collectives):
        start = collective.start
        requested, caller = requests[position] if len(requests) == len(collectives) else (start, "")
        count = bisect_right(finished, start, key=lambda pair: pair[0])
        freed, freed_lane = finished[count - 1] if count else (start - _THREAD_WAKE_UP, "")
        was_queued = freed > start - _THREAD_WAKE_UP and (not caller or freed > requested)
        asked = min(requested, start) if was_queued else start
        causes: list[Work | Moment] = [Moment(thread, asked) for thread in ([caller] if caller else computing)]
        if was_queued:
            causes.append(Moment(freed_lane, freed))
        else:
            unqueued.append(start)
        waits[lane].append(Wait(start, start, causes))
    for lane, collective in collectives:
        done = collective.end
        count = bisect_left(unqueued, done)
        for caller in computing:
            idle = _segment_at(lanes[caller], done)
            if idle and (idle.is_untraced or idle.frame.type == "collective"):
                since = max(idle.start, collective.start, *unqueued[max(0, count - 1) : count])
                if idle.end - done <= max(_THREAD_WAKE_UP, (done - since) // 4):
                    waits[caller].append(Wait(since, done, [Moment(lane, done)]))


def _segment_at(segments: list[HostSegment], time: int) -> HostSegment | None:
    """The segment that runs at `time`; on a boundary, the untraced one."""
    count = bisect_right(segments, time, key=_start)
    around = [segment for segment in segments[max(0, count - 2) : count] if segment.end >= time]
    return max(around, key=lambda segment: segment.is_untraced, default=None)


def _any_between(times: list[int], start: int, end: int) -> bool:
    return bisect_left(times, start) < bisect_left(times, end)

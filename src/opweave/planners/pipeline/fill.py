"""Put the weight gradients into a skeleton's gaps.

Before each move, a device runs its oldest W if memory demands it, or if the W fits in the wait for the move's input.
It also runs one that overruns the wait, if the move still meets its deadline, or if waiting would make its span the
longest so far and longer than a target (Qi et al. 2024). What is left runs at the end. Deadlines come from a first
pass without overruns: they are the latest starts that keep the last move on time. If they do not suffice, all is
tried again *eagerly*: each W follows its I until the device's last forward, which suits long Ws.
Ties go to the earlier pass. O(n) for each of a few passes. It never reorders the skeleton.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from opweave.planners.pipeline.drafts import TimedSequence, paths_to_end_s
from opweave.planners.pipeline.stages import Stages

_ROUNDING = 1 + 1e-9
_HOPELESS = 1.02  # Overruns can spare a W that memory would force later, so the first pass is not quite a bound.
_SLACK_SHARES = (0.0, 0.5, 0.25, 0.125)  # Of what the first passes leave to gain, by which deadlines are put off.


def fillings(stages: Stages, skeleton: Sequence[int], to_beat_s: float) -> Iterator[TimedSequence]:
    """Ends early once nothing better can come, or nothing that beats the given span."""
    work_s = max(stages.load_s) * stages.problem.microbatches
    for eager in (False, True):
        draft, last_move_s = _fill(stages, skeleton, eager, math.inf)
        yield draft
        chain_s = last_move_s + stages.seconds[stages.moves]
        least_s, span_s = max(chain_s, work_s), draft.span_s
        if not draft.sequence or least_s > to_beat_s * _HOPELESS or span_s <= least_s * _ROUNDING:
            return
        latest_s = [last_move_s - path_s for path_s in paths_to_end_s(stages, draft.sequence)]
        yield (draft := _fill(stages, skeleton, eager, 0.0)[0])
        span_s = min(span_s, draft.span_s)
        for target_s in [least_s + share * (span_s - least_s) for share in _SLACK_SHARES]:
            if span_s > target_s * _ROUNDING:
                yield (draft := _fill(stages, skeleton, eager, target_s, latest_s, target_s - chain_s)[0])
                span_s = min(span_s, draft.span_s)
        if span_s <= least_s * _ROUNDING:
            return
        to_beat_s = min(to_beat_s, span_s)


def _fill(
    stages: Stages,
    skeleton: Sequence[int],
    eager: bool,
    target_s: float,
    latest_s: Sequence[float] = (),
    slack_s: float = 0.0,
) -> tuple[TimedSequence, float]:
    """Also returns when the last move ends."""
    device_of = stages.device
    seconds = stages.seconds
    weight_code = stages.weight_code
    taken = stages.taken_bytes
    change = stages.change_bytes
    sending_s = stages.sending_s
    latency_s = stages.latency_s
    devices = stages.problem.devices
    microbatches = stages.problem.microbatches
    instant_s = max(seconds) * 1e-9
    arrivals: list[deque[float]] = [deque() for _ in range(stages.moves + 1)]
    arrivals[0].extend([0.0] * microbatches)
    weights: list[deque[int]] = [deque() for _ in range(devices)]
    room = list(stages.room_bytes)
    free_s = [math.inf] * devices
    port_s = [0.0] * devices
    span_s = [load_s * microbatches for load_s in stages.load_s]  # All its work, and its waits so far.
    target_s = max(target_s, *span_s)
    count, forwards_left = stages.count, [eager * len(own) * microbatches for own in stages.on_device]
    sequence: list[int] = []
    for move, deadline_s in zip(skeleton, latest_s or [0.0] * len(skeleton), strict=True):
        device, ready_s = device_of[move], arrivals[move].popleft()
        now, waiting = free_s[device], weights[device]
        if now == math.inf:
            now = ready_s
        while waiting:
            if taken[move] <= room[device] and forwards_left[device] <= 0:
                if ready_s <= now + instant_s:
                    break
                end_s = now + seconds[waiting[0]] - instant_s
                if end_s > ready_s and end_s > deadline_s + slack_s and span_s[device] + ready_s - now <= target_s:
                    break
            weight = waiting.popleft()
            sequence.append(weight)
            now += seconds[weight]
            room[device] -= change[weight]
        if taken[move] > room[device]:
            return TimedSequence.unfit(stages), math.inf
        if ready_s > now:
            span_s[device] += ready_s - now
            now = ready_s
            if span_s[device] + instant_s > target_s:
                target_s = span_s[device] + instant_s
        sequence.append(move)
        if move < count:
            forwards_left[device] -= 1
        room[device] -= change[move]
        free_s[device] = now = now + seconds[move]
        if sending_s[move]:
            port_s[device] = now = max(now, port_s[device]) + sending_s[move]
        arrivals[move + 1].append(now + latency_s[move])
        if weight_code[move]:
            waiting.append(weight_code[move])
    makespan_s = 0.0
    for end_s, waiting in zip(free_s, weights, strict=True):
        sequence += waiting
        makespan_s = max(makespan_s, end_s + sum([seconds[weight] for weight in waiting]))
    return TimedSequence(max(span_s), span_s[device_of[0]], makespan_s, stages, sequence), free_s[device_of[0]]

"""Put the weight gradients into a skeleton's gaps.

Before each move, a device runs its oldest W while memory demands it, while the wait for the move's input is at least
`share` of that W, or while waiting would make its span the longest so far and longer than `target_s`. What is left
runs at the end. O(n). Times are exact, except that a device's transfers queue up instead of sharing its link. It sees
one gap at a time, and not whom a late move holds up.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from opweave.planners.pipeline.stages import Stages


class Draft(NamedTuple):
    span_s: float  # The longest of any device; infinite if it does not fit in memory.
    first_span_s: float  # Of the first stage's device. The period lies between the two.
    stages: Stages
    sequence: Sequence[int]


def fill(stages: Stages, skeleton: Sequence[int], share: float, target_s: float) -> Draft:
    device_of, seconds, weight_code = stages.device, stages.seconds, stages.weight_code
    taken, change, sending_s, latency_s = stages.taken_bytes, stages.change_bytes, stages.sending_s, stages.latency_s
    devices, microbatches, instant_s = stages.problem.devices, stages.problem.microbatches, max(seconds) * 1e-9
    arrivals: list[deque[float]] = [deque() for _ in range(stages.moves + 1)]
    arrivals[0].extend([0.0] * microbatches)
    weights: list[deque[int]] = [deque() for _ in range(devices)]
    room, free_s, port_s = list(stages.room_bytes), [math.inf] * devices, [0.0] * devices
    span_s = [load_s * microbatches for load_s in stages.load_s]  # All its work, and its waits so far.
    target_s = max(target_s, *span_s)
    sequence: list[int] = []
    for move in skeleton:
        device, ready_s = device_of[move], arrivals[move].popleft()
        now, waiting = free_s[device], weights[device]
        if now == math.inf:
            now = ready_s
        while waiting and (
            taken[move] > room[device]
            or (
                (gap_s := ready_s - now) > instant_s
                and (gap_s + instant_s >= share * seconds[waiting[0]] or span_s[device] + gap_s > target_s + instant_s)
            )
        ):
            weight = waiting.popleft()
            sequence.append(weight)
            now += seconds[weight]
            room[device] -= change[weight]
        if taken[move] > room[device]:
            return Draft(math.inf, math.inf, stages, ())
        if ready_s > now:
            span_s[device] += ready_s - now
            now = ready_s
            if span_s[device] > target_s:
                target_s = span_s[device]
        sequence.append(move)
        room[device] -= change[move]
        free_s[device] = now = now + seconds[move]
        if sending_s[move]:
            port_s[device] = now = max(now, port_s[device]) + sending_s[move]
        arrivals[move + 1].append(now + latency_s[move])
        if weight_code[move]:
            waiting.append(weight_code[move])
    for waiting in weights:
        sequence += waiting
    return Draft(max(span_s), span_s[device_of[0]], stages, sequence)


def time_sequence(stages: Stages, sequence: Sequence[int], queued: bool = True) -> Draft:
    """The spans of a finished sequence. Unless transfers are `queued`, the first span is a lower bound."""
    device_of, seconds, moves, sending_s = stages.device, stages.seconds, stages.moves, stages.sending_s
    devices, latency_s = stages.problem.devices, stages.latency_s
    arrivals: list[deque[float]] = [deque() for _ in range(moves + 1)]
    arrivals[0].extend([0.0] * stages.problem.microbatches)
    first_s, free_s, port_s = [math.inf] * devices, [0.0] * devices, [0.0] * devices
    for code in sequence:
        device = device_of[code]
        if code >= moves:
            free_s[device] += seconds[code]
            continue
        now = arrivals[code].popleft()
        if now < free_s[device]:
            now = free_s[device]
        if now < first_s[device]:
            first_s[device] = now
        free_s[device] = now = now + seconds[code]
        if sending_s[code]:
            port_s[device] = now = (max(now, port_s[device]) if queued else now) + sending_s[code]
        arrivals[code + 1].append(now + latency_s[code])
    spans_s = [end - start for start, end in zip(first_s, free_s, strict=True)]
    return Draft(max(spans_s), spans_s[device_of[0]], stages, sequence)

"""Quick timings of a sequence, for use while searching.

They equal the simulator's, except that a device's transfers queue up instead of sharing its link. O(n).
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from opweave.planners.pipeline.stages import Stages

_ROUNDING = 1 + 1e-9


class TimedSequence(NamedTuple):
    span_s: float  # The longest of any device; infinite if it does not fit in memory.
    first_span_s: float  # Of the first stage's device. The period lies between the two.
    makespan_s: float
    stages: Stages
    sequence: Sequence[int]

    @classmethod
    def unfit(cls, stages: Stages) -> "TimedSequence":
        return cls(math.inf, math.inf, math.inf, stages, ())

    def beats(self, other: "TimedSequence") -> bool:
        return is_better(self[:3], other[:3])


def is_better(times_s: Sequence[float], others_s: Sequence[float]) -> bool:
    """The first pair that differs by more than rounding decides."""
    for own_s, other_s in zip(times_s, others_s, strict=True):
        if own_s * _ROUNDING < other_s or other_s * _ROUNDING < own_s:
            return own_s < other_s
    return False


def time_sequence(stages: Stages, sequence: Sequence[int], queued: bool = True) -> TimedSequence:
    """The spans of a finished sequence. Unless transfers are `queued`, the first span is a lower bound."""
    device_of = stages.device
    seconds = stages.seconds
    moves = stages.moves
    sending_s = stages.sending_s
    devices, latency_s = stages.problem.devices, stages.latency_s
    arrivals: list[deque[float]] = [deque() for _ in range(moves + 1)]
    arrivals[0].extend([0.0] * stages.problem.microbatches)
    first_s = [math.inf] * devices
    free_s = [0.0] * devices
    port_s = [0.0] * devices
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
    return TimedSequence(max(spans_s), spans_s[device_of[0]], max(free_s), stages, sequence)


def paths_to_end_s(stages: Stages, sequence: Sequence[int]) -> list[float]:
    """For each move of a sequence, the longest path from its start to the last move's end."""
    device_of = stages.device
    seconds = stages.seconds
    moves = stages.moves
    delay_s = [sending + latency for sending, latency in zip(stages.sending_s, stages.latency_s, strict=True)]
    onward: list[deque[float]] = [deque() for _ in range(moves + 1)]
    onward[moves].extend([0.0] * stages.problem.microbatches)
    after_s, paths_s = [-math.inf] * stages.problem.devices, []
    for code in reversed(sequence):
        device = device_of[code]
        if code < moves:
            path_s = max(after_s[device], onward[code + 1].popleft() + delay_s[code]) + seconds[code]
            onward[code].append(path_s)
            paths_s.append(path_s)
            after_s[device] = path_s
        else:
            after_s[device] += seconds[code]
    return paths_s[::-1]

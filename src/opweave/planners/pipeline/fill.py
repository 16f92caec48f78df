"""Put the weight gradients into a skeleton's gaps.

Before each move, a device runs its oldest W if memory demands it, or if the W fits in the wait for the move's input.
It also runs one that overruns the wait, if the move still meets its deadline, or if waiting would make its span the
longest so far and longer than a target (Qi et al. 2024). What is left runs at the end. Deadlines come from a first
pass without overruns: they are the latest starts that keep the last move on time. Ties go to the earlier pass.
O(n) for each of a few passes. It never reorders the skeleton.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

from opweave.planners.pipeline.drafts import Draft, paths_to_end_s
from opweave.planners.pipeline.stages import Stages

_HOPELESS = 1.02  # Overruns can spare a W that memory would force later, so the first pass is not quite a bound.
_SLACK_SHARES = (0.0, 0.5, 0.5)


def fillings(stages: Stages, skeleton: Sequence[int], to_beat_s: float) -> Iterator[Draft]:
    """Ends early once nothing better can come, or nothing that beats the given span."""
    best, last_move_s = _fill(stages, skeleton, math.inf)
    yield best
    least_s = max(last_move_s + stages.seconds[stages.moves], max(stages.load_s) * stages.problem.microbatches)
    if not best.sequence or least_s > to_beat_s * _HOPELESS or best.span_s <= least_s * (1 + 1e-9):
        return
    latest_s = [last_move_s - path_s for path_s in paths_to_end_s(stages, best.sequence)]
    yield (draft := _fill(stages, skeleton, 0.0)[0])
    span_s = min(best.span_s, draft.span_s)
    spare_s, slack_s = least_s - last_move_s - stages.seconds[stages.moves], 0.0
    for share in _SLACK_SHARES:
        if span_s <= least_s * (1 + 1e-9):
            return
        slack_s = share * (slack_s or span_s - least_s)
        yield (draft := _fill(stages, skeleton, least_s + slack_s, latest_s, spare_s + slack_s)[0])
        span_s = min(span_s, draft.span_s)


def _fill(
    stages: Stages, skeleton: Sequence[int], target_s: float, latest_s: Sequence[float] = (), slack_s: float = 0.0
) -> tuple[Draft, float]:
    """Also returns when the last move ends."""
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
    for move, deadline_s in zip(skeleton, latest_s or [0.0] * len(skeleton), strict=True):
        device, ready_s = device_of[move], arrivals[move].popleft()
        now, waiting = free_s[device], weights[device]
        if now == math.inf:
            now = ready_s
        while waiting:
            if taken[move] <= room[device]:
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
            return Draft.unfit(stages), math.inf
        if ready_s > now:
            span_s[device] += ready_s - now
            now = ready_s
            if span_s[device] + instant_s > target_s:
                target_s = span_s[device] + instant_s
        sequence.append(move)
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
    return Draft(max(span_s), span_s[device_of[0]], makespan_s, stages, sequence), free_s[device_of[0]]

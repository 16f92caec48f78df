"""List scheduling: a free device takes its most urgent move that has arrived and fits, or else its oldest W.

A move's urgency is its rank plus its micro-batch, least first; ties go to the earlier move. A stage holds at most its
cap of micro-batches, and a device always keeps room for one micro-batch in each of its stages, so the oldest one can go
on and nothing deadlocks. O(n (log devices + stages per device)). It never waits for a move that is about to arrive.
"""

import math
from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush

from opweave.planners.pipeline.stages import Stages


def list_schedule(stages: Stages, ranks: Sequence[float], caps: Sequence[int]) -> list[int]:
    """`ranks` is by move, `caps` by stage. Every device must have room for one micro-batch."""
    count, moves, device_of, seconds = stages.count, stages.moves, stages.device, stages.seconds
    taken, change, weight_code = stages.taken_bytes, stages.change_bytes, stages.weight_code
    sending_s, latency_s, saved = stages.sending_s, stages.latency_s, stages.saved_bytes
    devices, instant_s = stages.problem.devices, max(seconds) * 1e-9
    arrivals: list[deque[float]] = [deque() for _ in range(moves)]
    arrivals[0].extend([0.0] * stages.problem.microbatches)
    offered: list[list[int]] = [[] for _ in range(devices)]  # The moves that have arrivals.
    offered[device_of[0]].append(0)
    weights: list[deque[int]] = [deque() for _ in range(devices)]
    urgency, in_flight, room = list(ranks), [0] * count, list(stages.room_bytes)
    unpromised = [stages.problem.memory_limit_bytes - need for need in stages.least_bytes()]
    free_s, port_s, wake_s = [0.0] * devices, [0.0] * devices, [math.inf] * devices
    wake_s[device_of[0]] = 0.0
    events, sequence = [(0.0, device_of[0])], []
    while events:
        now, device = heappop(events)
        if now != wake_s[device]:
            continue
        code, best, soonest = -1, math.inf, math.inf
        for move in offered[device]:
            if taken[move] > room[device] or (
                move < count and in_flight[move] and (in_flight[move] >= caps[move] or saved[move] > unpromised[device])
            ):
                continue
            if (arrival := arrivals[move][0]) > now + instant_s:
                soonest = min(soonest, arrival)
            elif urgency[move] < best or (urgency[move] == best and move < code):
                code, best = move, urgency[move]
        if code < 0 and not weights[device]:
            wake_s[device] = soonest
            if soonest < math.inf:
                heappush(events, (soonest, device))
            continue
        if code < 0:
            code = weights[device].popleft()
        sequence.append(code)
        room[device] -= change[code]
        wake_s[device] = free_s[device] = end_s = now + seconds[code]
        heappush(events, (end_s, device))
        if code >= moves:
            continue
        urgency[code] += 1
        arrivals[code].popleft()
        if not arrivals[code]:
            offered[device].remove(code)
        if code < count:
            unpromised[device] -= saved[code] if in_flight[code] else 0
            in_flight[code] += 1
        else:
            stage = moves - 1 - code
            in_flight[stage] -= 1
            unpromised[device] += saved[stage] if in_flight[stage] else 0
            if weight_code[code]:
                weights[device].append(weight_code[code])
        if code + 1 < moves:
            if sending_s[code]:
                port_s[device] = end_s = max(end_s, port_s[device]) + sending_s[code]
            receiver, arrival = device_of[code + 1], end_s + latency_s[code]
            if not arrivals[code + 1]:
                offered[receiver].append(code + 1)
            arrivals[code + 1].append(arrival)
            if arrival < wake_s[receiver] and free_s[receiver] < wake_s[receiver]:
                wake_s[receiver] = max(arrival, free_s[receiver])
                heappush(events, (wake_s[receiver], receiver))
    return sequence


def entry_caps(stages: Stages) -> list[int]:
    """A micro-batch that enters a device reserves room in all that device's stages."""
    return [stages.most_in_flight(device) for device in stages.allocation.devices]

"""Orders of forwards and backwards in which every micro-batch follows one pattern.

Move c of micro-batch m has the key m + lag[c], and each device goes by rising key; ties go to the earlier move. Lags
never fall along the moves, so no such order can deadlock. O(n log n). The pattern is the same from first micro-batch
to last, and takes no account of when results arrive.
"""

from collections.abc import Sequence

import numpy as np

from opweave.planners.pipeline.stages import Stages


def by_lags(lags: Sequence[float], microbatches: int) -> list[int]:
    keys = np.add.outer(np.array(lags, float), np.arange(microbatches))
    skeleton: list[int] = (np.argsort(keys.ravel(), kind="stable") // microbatches).tolist()
    return skeleton


def by_leads(leads: Sequence[int], microbatches: int) -> list[int]:
    """Stage s runs leads[s] forwards, and then a backward and a forward by turns. Leads must not rise."""
    return by_lags([0] * len(leads) + [lead - 1 for lead in reversed(leads)], microbatches)


def with_early_start(stages: Stages, skeleton: Sequence[int]) -> list[int]:
    """Brings forward the forwards that each device's first stage runs before its first backward.

    The device opens with one for each move until a micro-batch comes back to it, and then runs one after every other
    move. Empty if the result would deadlock.
    """
    orders = stages.by_device(skeleton)
    for order, (first, *later) in zip(orders, stages.on_device, strict=True):
        opening = (later[0] if later else stages.backward(first)) - first
        end = order.index(stages.backward(first))
        others = [move for move in order[:end] if move != first]
        early = end - len(others)
        last = [first] if order[end - 1] == first else []  # It may need freed room.
        early -= len(last)
        start = [first] * min(opening, early)
        early -= len(start)
        for number, move in enumerate(others):
            start += [move, first] if number < early else [move]
        order[:end] = start + [first] * (early - len(others)) + last
    return merge(stages, orders)


def merge(stages: Stages, orders: Sequence[Sequence[int]]) -> list[int]:
    """One sequence that keeps each device's order. Empty if they deadlock."""
    moves, device_of = stages.moves, stages.device
    arrived, left = [stages.problem.microbatches] + [0] * moves, [0] * len(device_of)  # Moves, and weight gradients.
    turns = [0] * len(orders)
    to_try = [device_of[0]]
    sequence = []
    while to_try:
        device = to_try.pop()
        order, turn = orders[device], turns[device]
        while turn < len(order) and (arrived if (code := order[turn]) < moves else left)[code]:
            sequence.append(code)
            turn += 1
            if code >= moves:
                left[code] -= 1
                continue
            arrived[code] -= 1
            arrived[code + 1] += 1
            left[stages.weight_code[code]] += 1
            if arrived[code + 1] == 1 and code + 1 < moves:
                to_try.append(device_of[code + 1])
        turns[device] = turn
    return sequence if len(sequence) == sum(map(len, orders)) else []

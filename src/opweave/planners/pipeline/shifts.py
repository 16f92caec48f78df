"""Improve a finished sequence by local search.

Each try shifts one action a few places within its device's order, and is kept if it fits and is no worse, so the search
can cross plateaus. The draws are seeded, and ties go to the first found. O(n) a try, so it serves small problems only;
it never climbs out of a local optimum.
"""

import random

from opweave.planners.pipeline.drafts import TimedSequence, time_sequence
from opweave.planners.pipeline.skeletons import merge

_DISTANCES = (-3, -2, -1, -1, 1, 1, 2, 3)


def improve_by_shifts(draft: TimedSequence, tries: int) -> TimedSequence:
    stages, draws = draft.stages, random.Random(0)
    orders, limit_bytes = stages.by_device(draft.sequence), stages.problem.memory_limit_bytes
    least_s = max(stages.load_s) * stages.problem.microbatches * (1 + 1e-9)
    best = draft
    for _ in range(tries):
        if best.span_s <= least_s:
            break
        device = draws.randrange(len(orders))
        order = orders[device]
        place = draws.randrange(len(order))
        shifted = order.copy()
        shifted.insert(max(place + draws.choice(_DISTANCES), 0), shifted.pop(place))
        if shifted == order or stages.device_peak_bytes(device, shifted) > limit_bytes:
            continue
        orders[device] = shifted
        sequence = merge(stages, orders)
        if not sequence or draft.beats(tried := time_sequence(stages, sequence)):
            orders[device] = order
            continue
        draft = tried
        if draft.beats(best):
            best = draft
    return best

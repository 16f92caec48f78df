"""The skeletons that auto tries for an allocation, the most promising first.

A recipe makes a skeleton from stages, so it can be tried again when boundaries have moved. With one stage on a device
they are 1F1B with longer leads; with several, a steady pattern whose pace keeps to the memory limit; and for both, the
orders of list schedules. A recipe may return nothing, or a skeleton that turns out not to fit.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from opweave.planners.pipeline.greedy import entry_caps, list_schedule
from opweave.planners.pipeline.skeletons import by_lags, by_leads, with_early_start
from opweave.planners.pipeline.stages import Stages

Recipe = Callable[[Stages], list[int]]


def recipes_for(stages: Stages) -> list[Recipe]:
    listed: list[Recipe] = [partial(_listed, pace=pace) for pace in (1.0, 2.0, 0.7)]
    preferring: list[Recipe] = [partial(_preferring, backward=backward) for backward in (True, False)]
    if stages.count == stages.problem.devices:
        first, *others = (
            partial(_leading, share=share, extra=extra, tapered=tapered)
            for share in (1.0, 0.75, 0.5, 1.5)
            for tapered in (True, False)
            for extra in (1, 0)
        )
        return [first, preferring[1], *others[:3], preferring[0], *listed, *others[3:]]
    first, *others = (
        partial(_steady, pace=pace, shrink=shrink, early=early)
        for pace, shrink in ((1.0, 1.0), (2.0, 1.0), (1.0, 0.9), (1.5, 1.0), (0.7, 1.0), (1.0, 0.75))
        for early in (True, False)
    )
    return [first, listed[0], *preferring, *others[:3], *listed[1:], *others[3:]]


def _leading(stages: Stages, share: float, extra: int, tapered: bool) -> list[int]:
    """Each stage leads by `share` of the forwards that fit before its first gradient is back, and `extra`.

    Where memory cuts the first stage's lead, `tapered` cuts the later ones in proportion.
    """
    starts_s, count = _starts_s(stages), stages.count
    trips_s = [starts_s[stages.backward(stage)] - starts_s[stage] - stages.seconds[stage] for stage in range(count)]
    paces_s = accumulate(stages.seconds[:count], max)
    most = [
        min(1 + extra + int(min(share * trip_s / pace_s + 1e-9, 1e9)), cap) if pace_s else cap
        for trip_s, pace_s, cap in zip(trips_s, paces_s, entry_caps(stages), strict=True)
    ]
    if tapered and trips_s[0]:
        wanted = [1 + int((most[0] - 1) * trip_s / trips_s[0] + 0.5) for trip_s in trips_s]
        most = list(map(min, wanted, entry_caps(stages)))
    return by_leads(list(accumulate(most, min)), stages.problem.microbatches)


def _steady(stages: Stages, pace: float, shrink: float, early: bool) -> list[int]:
    skeleton = by_lags(_lags(stages, pace, shrink), stages.problem.microbatches)
    return with_early_start(stages, skeleton) if early else skeleton


def _listed(stages: Stages, pace: float) -> list[int]:
    """Follows the steady pattern, but runs whatever has arrived rather than wait."""
    lags = _lags(stages, pace, 1.0)
    caps = [math.ceil(lags[stages.backward(stage)] - lags[stage]) for stage in range(stages.count)]
    return [code for code in list_schedule(stages, lags, caps) if code < stages.moves]


def _preferring(stages: Stages, backward: bool) -> list[int]:
    ranks = [0] * stages.count + [stages.problem.microbatches * (-1 if backward else 1)] * stages.count
    return [code for code in list_schedule(stages, ranks, entry_caps(stages)) if code < stages.moves]


def _lags(stages: Stages, pace: float, shrink: float) -> list[float]:
    """At pace 1, a device has as many micro-batches in flight as there are devices, if memory allows."""
    step = pace * stages.problem.devices / stages.count
    for own, room, growth in zip(stages.on_device, stages.room_bytes, stages.growth_bytes, strict=True):
        if held := sum(stages.saved_bytes[stage] * (stages.backward(stage) - stage) for stage in own):
            step = min(step, (room - growth) / held)
    return [step * shrink * (move - (move >= stages.count) / 2) for move in range(stages.moves)]


def _starts_s(stages: Stages) -> list[float]:
    """When a lone micro-batch begins each move."""
    return [0.0, *accumulate(map(sum, zip(stages.seconds, stages.sending_s, stages.latency_s, strict=False)))]

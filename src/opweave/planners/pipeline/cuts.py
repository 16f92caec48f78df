"""Cut the layers into stages so that the busiest device has the least to do.

A stage costs the longer of its computing and its transfers, plus their share of filling the pipeline. Dynamic
programming finds the least bottleneck among cuts that fit in memory; ties go to the most even stages. If none fits, it
returns the cuts that need least memory. O(S L^2), so long models are cut at a few hundred places only. With several
stages on a device, boundaries then move while that evens out the devices. It knows nothing of the order.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.schedule import Allocation
from opweave.planners.pipeline.problem import PipelineProblem

_MOST_ACTIONS_BY_CHOICE = 100_000
_MOST_PLACES = 400
_MOST_TABLE_CELLS = 10**8
_MOST_MOVES_TRIED = 1000
_ROUNDING = 1 + 1e-9


class _StageKind(NamedTuple):
    sharing: int  # How many stages its device has.
    in_flight: int
    speed: float


def most_stages(problem: PipelineProblem) -> int:
    """One for each layer, unless that makes more actions than can be planned in seconds."""
    rounds = _MOST_ACTIONS_BY_CHOICE // (3 * problem.microbatches * problem.devices)
    return min(len(problem.layers), max(rounds, 1) * problem.devices)


def looped(devices: int, stages: int) -> tuple[int, ...]:
    return tuple(stage % devices for stage in range(stages))


def folded(devices: int, stages: int) -> tuple[int, ...]:
    """There and back: a V for two stages on each device."""
    return tuple(min(stage % (2 * devices), (-1 - stage) % (2 * devices)) for stage in range(stages))


def balance(problem: PipelineProblem, devices: tuple[int, ...], in_flight: Sequence[int] = ()) -> Allocation:
    """`devices` and `in_flight`, the micro-batches that must fit at once, are by stage."""
    count = len(devices)
    if count == len(problem.layers):
        return Allocation(tuple(range(count)), devices)
    sums = _Sums(problem)
    places = sums.places(max(_MOST_PLACES, 2 * count))
    if count * len(places) ** 2 > _MOST_TABLE_CELLS:
        return Allocation(tuple(stage * len(problem.layers) // count for stage in range(count)), devices)
    low, high = places[:, None], places[None, :]
    # Stages of one device should share its load, so each counts as if all were like it.
    sharing = Counter(devices)
    pairs = zip(devices, in_flight or [1] * count, strict=True)
    kinds = [_StageKind(sharing[device], held, problem.speed_of(device)) for device, held in pairs]
    cost_s = {
        speed: np.where(low < high, sums.cost_s(low, high, speed), np.inf) for speed in {kind.speed for kind in kinds}
    }
    need_bytes = {
        kind: np.where(low < high, kind.sharing * sums.need_bytes(low, high, kind.in_flight), np.inf)
        for kind in {*kinds}
    }
    limit_bytes = problem.memory_limit_bytes
    if count > problem.devices:
        limit_bytes = np.inf  # Only `_even_out` sees a device's stages together.
    elif limit_bytes < np.inf:
        limit_bytes = max(limit_bytes, _cheapest([need_bytes[kind] for kind in kinds], np.maximum)[0])
    costs = {
        kind: np.where(need <= limit_bytes, kind.sharing * cost_s[kind.speed], np.inf)
        for kind, need in need_bytes.items()
    }
    bottleneck_s = _cheapest([costs[kind] for kind in kinds], np.maximum)[0] * _ROUNDING
    squares = {kind: np.where(cost <= bottleneck_s, cost**2 / kind.sharing, np.inf) for kind, cost in costs.items()}
    first_layers = places[_cheapest([squares[kind] for kind in kinds], np.add)[1]]
    allocation = Allocation(tuple(first_layers.tolist()), devices)
    return _even_out(sums, allocation) if count > problem.devices else allocation


def moved_boundaries(allocation: Allocation, layers: int, distance: int = 1) -> Iterator[Allocation]:
    bounds = (*allocation.first_layers, layers)
    for stage in range(1, len(allocation.devices)):
        for first in (bounds[stage] - distance, bounds[stage] + distance):
            if bounds[stage - 1] < first < bounds[stage + 1]:
                yield Allocation((*bounds[:stage], first, *bounds[stage + 1 : -1]), allocation.devices)


class _Sums:
    """Running totals, from which any stretch of layers is priced at once."""

    def __init__(self, problem: PipelineProblem) -> None:
        self.problem, layers = problem, problem.layers
        self.work_s = np.cumsum([0.0] + [each.forward_s + each.input_grad_s + each.weight_grad_s for each in layers])
        self.saved = np.cumsum([0.0] + [layer.saved_bytes for layer in layers])
        self.for_weight = np.cumsum([0.0] + [layer.saved_for_weight_bytes for layer in layers])
        self.resident = np.cumsum([0.0] + [layer.resident_bytes for layer in layers])
        self.sending_s = np.array([0, *(layer.output_bytes for layer in layers[:-1]), 0], float)
        self.sending_s /= problem.link.bytes_per_s

    def places(self, most: int) -> Ints:
        """Where cuts may go, with both ends: evenly spread by count and by work."""
        layers = len(self.problem.layers)
        if layers <= most:
            return np.arange(layers + 1)
        by_work = np.searchsorted(self.work_s, np.linspace(0, self.work_s[-1], most // 2)).clip(0, layers)
        return np.union1d(np.arange(most // 2 + 1) * layers // (most // 2), by_work)

    def cost_s(self, low: Ints, high: Ints, speed: float | Floats) -> Floats:
        work_s, sending_s = (self.work_s[high] - self.work_s[low]) / speed, self.sending_s[low] + self.sending_s[high]
        cost_s: Floats = np.maximum(work_s, sending_s) + (work_s + sending_s) / self.problem.microbatches
        return cost_s

    def need_bytes(self, low: Ints, high: Ints, in_flight: int) -> Floats:
        saved, for_weight = self.saved[high] - self.saved[low], self.for_weight[high] - self.for_weight[low]
        need: Floats = (
            self.resident[high] - self.resident[low] + (in_flight - 1) * saved + np.maximum(saved, for_weight)
        )
        return need


def _cheapest(tables: Sequence[Floats], combine: np.ufunc) -> tuple[float, list[int]]:
    """tables[stage][first place][last place] is a cost. Returns the least combined cost, and each first place."""
    best, choices = np.full(len(tables[0]), np.inf), []
    best[0] = 0.0
    for table in tables:
        totals = combine(best[:, None], table)
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    firsts = [len(best) - 1]
    for choice in reversed(choices):
        firsts.append(int(choice[firsts[-1]]))
    return float(best[-1]), firsts[:0:-1]


def _even_out(sums: _Sums, allocation: Allocation) -> Allocation:
    def unevenness(candidate: Allocation) -> tuple[float, float]:
        bounds = np.array([*candidate.first_layers, layers])
        need_bytes = np.bincount(devices, sums.need_bytes(bounds[:-1], bounds[1:], 1))
        load_s = np.bincount(devices, sums.cost_s(bounds[:-1], bounds[1:], speeds))
        return np.maximum(need_bytes - sums.problem.memory_limit_bytes, 0).sum(), (load_s**4).sum() ** 0.25

    layers, devices = len(sums.problem.layers), np.array(allocation.devices)
    speeds = np.array([sums.problem.speed_of(device) for device in allocation.devices])
    best, tries = unevenness(allocation), 0
    while tries < _MOST_MOVES_TRIED:
        scored = [(unevenness(other), other) for step in (1, 2) for other in moved_boundaries(allocation, layers, step)]
        score, other = min(scored, key=lambda pair: pair[0], default=(best, allocation))
        if (score[0], score[1] * _ROUNDING) >= best:
            break
        best, allocation, tries = score, other, tries + len(scored)
    return allocation

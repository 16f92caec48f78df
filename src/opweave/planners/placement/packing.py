"""Finds some way to fit the units into the devices, or says what is lacking.

That is bin packing. Backtracking settles small cases either way; larger ones get a search by swaps, which can miss.
"""

import random

import numpy as np

from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes
from opweave.planners.placement.instance import Instance

_MOST_BACKTRACKS, _MOST_SWAPS = 50_000, 1_000_000


def require_a_device_for_each_unit(instance: Instance) -> None:
    largest_bytes = np.zeros(len(instance.cluster.kinds))
    np.maximum.at(largest_bytes, instance.times.kind, instance.memory_bytes)
    runs_on = np.isfinite(instance.unit_s)
    for unit in np.flatnonzero(~runs_on.any(axis=1))[:1].tolist():
        raise OpweaveError(f"Cannot place {instance.describe(unit)}: {_lacking_kind(instance, unit)}.")
    most_bytes = np.where(runs_on, largest_bytes, 0).max(axis=1)
    for unit in np.flatnonzero(most_bytes < instance.unit_bytes)[:1].tolist():
        needed, offered = _told_apart(instance.unit_bytes[unit], most_bytes[unit])
        raise OpweaveError(
            f"Cannot place {instance.describe(unit)}: it needs {needed} of memory, "
            f"but the largest device that can run it has {offered}."
        )


def _lacking_kind(instance: Instance, unit: int) -> str:
    common: set[str] | None = None
    limited_by = ""
    for op in instance.members(unit).tolist():
        if not isinstance(seconds := instance.costs.seconds[op], float | int):
            name = instance.graph.ops[op].name
            if common is not None and common.isdisjoint(seconds):
                return (
                    f"no kind of device runs all of it. {name!r} needs {' or '.join(seconds)}, "
                    f"but {limited_by!r} needs {' or '.join(sorted(common))}"
                )
            if common is None or not common.issubset(seconds):
                common, limited_by = set(seconds) if common is None else common.intersection(seconds), name
    wanted, present = " or ".join(sorted(common or ())), ", ".join(instance.cluster.kinds)
    return f"{limited_by!r} needs a device of kind {wanted}, but the cluster has only {present}"


def _told_apart(*sizes: float) -> list[str]:
    texts = [format_bytes(size) for size in sizes]
    return texts if len(set(texts)) == len(texts) else [f"{size:,.0f} B" for size in sizes]


def pack(instance: Instance) -> dict[int, int]:
    """A device for each unit that takes memory, the most awkward unit first."""
    _require_enough_memory(instance)
    choices = {
        unit: np.flatnonzero(instance.suits(unit)).tolist() for unit in np.flatnonzero(instance.unit_bytes).tolist()
    }
    units = sorted(choices, key=lambda unit: (len(choices[unit]), -instance.unit_bytes[unit]))
    sizes, options = instance.unit_bytes[units].tolist(), [choices[unit] for unit in units]
    devices, deepest, proven = _backtrack(sizes, options, instance.memory_bytes.tolist(), instance.times.kind.tolist())
    if devices is None and not proven:
        devices = _swap(sizes, options, instance.memory_bytes.tolist())
    if devices is None:
        verdict = "there is no way" if proven else "no way was found"
        raise OpweaveError(
            f"Cannot place {instance.describe(units[deepest])}: {verdict} to pack the others that leaves the "
            f"{format_bytes(sizes[deepest])} of memory that it needs on one device."
        )
    return dict(zip(units, devices, strict=True))


def _require_enough_memory(instance: Instance) -> None:
    runs_on = np.isfinite(instance.unit_s)
    for kinds in np.vstack([np.unique(runs_on, axis=0), runs_on.any(axis=0)]):
        bound = np.flatnonzero(~(runs_on & ~kinds).any(axis=1))
        needed_bytes, offered_bytes = instance.unit_bytes[bound], instance.memory_bytes[kinds[instance.times.kind]]
        if needed_bytes.sum() > offered_bytes.sum():
            needed, offered = _told_apart(needed_bytes.sum(), offered_bytes.sum())
            names = " and ".join(kind for kind, wanted in zip(instance.cluster.kinds, kinds, strict=True) if wanted)
            raise OpweaveError(
                f"Cannot place {instance.describe(bound[needed_bytes.argmax()])}, which needs "
                f"{format_bytes(needed_bytes.max())}: with the others it needs {needed} of memory on the {names} "
                f"devices, which have {offered} in all."
            )


def _backtrack(
    sizes: list[float], options: list[list[int]], free: list[float], kinds: list[int]
) -> tuple[list[int] | None, int, bool]:
    """Best fit first. Also returns the furthest unit that failed, and whether every way was tried."""
    chosen: list[int] = []
    untried: list[list[int]] = []
    backtracks = deepest = 0
    while len(chosen) < len(sizes):
        unit = len(chosen)
        if len(untried) == unit:
            unlike = {(free[device], kinds[device]): device for device in options[unit] if free[device] >= sizes[unit]}
            untried.append([unlike[key] for key in sorted(unlike, reverse=True)])
        if untried[-1]:
            chosen.append(untried[-1].pop())
            free[chosen[-1]] -= sizes[unit]
            continue
        backtracks, deepest = backtracks + 1, max(deepest, unit)
        if not chosen or backtracks > _MOST_BACKTRACKS:
            return None, deepest, not chosen
        untried.pop()
        free[chosen.pop()] += sizes[unit - 1]
    return chosen, deepest, True


def _swap(sizes: list[float], options: list[list[int]], free: list[float]) -> list[int] | None:
    """Move and swap units at random, keeping what overflows no more, and now and then what does."""
    chance, devices = random.Random(0), []
    for size, choices in zip(sizes, options, strict=True):
        devices.append(max(choices, key=free.__getitem__))
        free[devices[-1]] -= size
    for turn in range(_MOST_SWAPS):
        one, other = chance.randrange(len(sizes)), chance.randrange(len(sizes))
        here, swaps = devices[one], turn % 4 > 0
        there = devices[other] if swaps else chance.choice(options[one])
        if here == there or (swaps and (there not in options[one] or here not in options[other])):
            continue
        moved = sizes[one] - swaps * sizes[other]
        before = min(free[here], 0) + min(free[there], 0)
        if min(free[here] + moved, 0) + min(free[there] - moved, 0) >= before or chance.random() < 0.001:
            free[here], free[there] = free[here] + moved, free[there] - moved
            devices[one] = there
            if swaps:
                devices[other] = here
            if min(free) >= 0:
                return devices
    return None

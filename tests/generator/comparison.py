"""Finds the first thing that a user could tell apart between two runs, other than by their rounding.

Everything but floating-point values must be equal, and those must be within a few units of their last place. A larger
difference is put down to rounding only if eager itself moves about as far, in that very value and call, when its
operators round otherwise. That covers sums that cancel, and a `floor` or a comparison that falls the other way. Once
rounding has changed a run's course like that, its later calls say nothing, and are not compared.
"""

import math
from dataclasses import dataclass

import numpy as np

from generator.allowed import ALLOWED
from generator.observation import ABSENT, Numbers

SINGLE_EPSILON = float(np.finfo(np.float32).eps)
MARGIN_OVER_NOISE = 30
CHANGE_OF_COURSE = 0.01


@dataclass(frozen=True)
class Difference:
    call: int
    path: str
    aspect: str
    expected: object
    got: object
    size: float = math.inf  # Relative, between floating-point values.

    def __str__(self):
        expected, got = _shown(self.expected), _shown(self.got)
        by = f" (off by {self.size:.1e})" if self.size < math.inf else ""
        return f"call {self.call}: {self.aspect} of {self.path}: expected {expected}, got {got}{by}"


@dataclass(frozen=True)
class Comparison:
    difference: Difference | None
    is_cut_short: bool = False  # By rounding.


def compare(expected, got, front_end=None, noisy_runs=()):
    """Each run is a list of `observed` facts, one for each call.

    `noisy_runs` are of eager with other rounding. It may be lazy: it is read only as far as a difference needs it.
    """
    known, unread = [], iter(noisy_runs)

    def is_rounding(difference):
        if any(_moves_as_far(expected, noisy, difference) for noisy in known):
            return True
        for noisy in unread:
            known.append(noisy)
            if _moves_as_far(expected, noisy, difference):
                return True
        return False

    for call, (wanted, found) in enumerate(zip(expected, got, strict=False)):
        has_changed_course = False
        for difference in _differences(call, wanted, found):
            if any(allows(front_end, difference, wanted) for allows in ALLOWED):
                continue
            if not is_rounding(difference):
                return Comparison(difference)
            has_changed_course |= difference.size > CHANGE_OF_COURSE and not _is_tiny(difference)
        if has_changed_course:
            return Comparison(None, is_cut_short=True)
    if len(expected) != len(got):
        return Comparison(Difference(min(len(expected), len(got)), "the run", "length", len(expected), len(got)))
    return Comparison(None)


def _differences(call, expected, got):
    weight = expected.get(("model.head.weight", "value"))
    least_epsilon = min(weight.epsilon, SINGLE_EPSILON) if isinstance(weight, Numbers) else 0.0
    for key in expected | got:
        wanted, found = expected.get(key, ABSENT), got.get(key, ABSENT)
        if size := _distance(wanted, found):
            is_close = size < math.inf and size <= _tolerance(max(wanted.epsilon, least_epsilon))
            if not is_close:
                yield Difference(call, *key, wanted, found, size)


def _tolerance(epsilon):
    if epsilon > SINGLE_EPSILON:
        return epsilon
    return 1e-5 if epsilon == SINGLE_EPSILON else 1e-12


def _distance(expected, got):
    """The largest error of an element, relative to its own size plus the typical one. Infinite if they are unlike."""
    if not (isinstance(expected, Numbers) and isinstance(got, Numbers)):
        return 0.0 if type(expected) is type(got) and expected == got else math.inf
    wanted, found = expected.values, got.values
    if wanted.shape != found.shape:
        return math.inf
    if wanted.tobytes() == found.tobytes():
        return 0.0
    finite = np.isfinite(wanted) & np.isfinite(found)
    if not np.array_equal(wanted[~finite], found[~finite], equal_nan=True):
        return math.inf
    wanted, found = wanted[finite], found[finite]
    if np.array_equal(wanted, found):
        return 0.0
    sizes = np.maximum(abs(wanted), abs(found))
    scale = sizes / 2 + np.median(sizes[sizes > 0]) / 2
    with np.errstate(all="ignore"):
        return float(np.nanmax(abs(wanted / scale - found / scale)))


def _moves_as_far(expected, noisy, difference):
    if difference.call >= len(noisy):
        return False
    key = difference.path, difference.aspect
    moved = _distance(expected[difference.call].get(key, ABSENT), noisy[difference.call].get(key, ABSENT))
    return moved * MARGIN_OVER_NOISE >= difference.size


def _is_tiny(difference):
    """As a gradient is that is zero in theory. It is all noise, and yet moves nothing else."""
    return difference.size < math.inf and np.nanmax(abs(difference.expected.values - difference.got.values)) < 1e-6


def _shown(value):
    if isinstance(value, Numbers):
        value = value.values.flatten()[:4].tolist() if value.values.ndim else value.values.item()
    return f"{value!r:.200}"

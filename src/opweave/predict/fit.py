"""Fits a calibration to past runs: least squares of the logarithm of predicted over measured throughput.

A closed form is solved from a slow link and from slow hosts, corrected run by run to agree with the simulator, and
solved again. From the best of these, Gauss-Newton steps follow the simulator's own slopes. Noisy runs shrink all costs
alike, so that what they cannot tell apart is shared out; exact ties go to the link. A run is simulated about 13 times.
The search is local.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes_per_s, format_seconds
from opweave.formats.calibration import Calibration
from opweave.formats.past_runs import PastRun
from opweave.predict.replay import PastRunPredictor

# The search counts each cost in shares: at 1, it alone would explain the run that it bounds most tightly.
_LEAST, _MOST = np.array([1e-3, 0, 0, 0]), 4.0
_TIES = np.array([1e-4, 3e-3, 1e-3, 1e-3])
_SLOW_LINK, _SLOW_HOSTS = (0.8, 0.01, 0.01, 0.5), (0.1, 0.01, 0.5, 0.5)
_PER_LINK, _LATENCY, _PER_BYTE = range(3)
_ROUNDS, _FEW_CROWDS = 6, 3  # Asynchronous crowds are slow to simulate: with more of them, slopes are taken once.
_PRIOR_SHARE = 0.5
_NUDGE, _EXACT = 0.03, 1e-5
_NOISE, _POOR = 0.02, 0.1  # No measurement is trusted beyond the first; a mean error above the second is flagged.
_TRIED = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1, 1.5, 2, _MOST])
_FIELDS = ("bandwidth_bytes_per_s", "latency_s", "receive_s_per_byte", "receive_s_per_message")
_TITLES = ("the bandwidth", "the latency", "the cost of receiving a megabyte", "the cost of receiving a message")


@dataclass(frozen=True)
class Fit:
    calibration: Calibration
    runs: Sequence[PastRun]
    steps_per_s: list[float]  # As fitted, by run.
    mean_error: float  # Of the runs that did not give a computing time.
    worst_error: float
    undetermined: list[str]  # Fields of the calibration.


def fit_calibration(runs: Sequence[PastRun]) -> Fit:
    replay = PastRunPredictor(runs)
    telling = ~replay.is_anchor & [run.workers > 1 or run.strategy != "all-reduce" for run in runs]
    if not telling.any():
        raise OpweaveError("no run says anything about the network: add runs with 2 or more workers.")
    search = _CostFit(replay)
    shares = search.best()
    costs = shares * search.scale
    rates, compute_s = search.simulated(shares)
    errors = np.abs(rates / replay.measured - 1)
    mean, worst = float(errors[~replay.is_anchor].mean()), int(errors.argmax())
    notes = [
        f"Fitted to {len(runs)} past run{'s' * (len(runs) > 1)}, with a mean error of {mean:.1%}; the worst is "
        f"{errors[worst]:.1%}, on line {runs[worst].line}. Other runs may be predicted less well."
    ]
    if mean > _POOR:
        notes.append("The fit is poor: check that all runs used one kind of host and network.")
    if not all(run.profile for run in runs):
        notes.append("A model without a profile is taken as equal layers and tensors, a third of its time forward.")
    notes += [
        f"The computing time of {runs[number].model or 'the model'}, {format_seconds(compute_s[number])}, is derived "
        f"from its run with 1 worker on line {runs[number].line}, which the mean error leaves out."
        for number in np.flatnonzero(replay.is_anchor).tolist()
    ]
    undetermined = []
    for cost, field in enumerate(_FIELDS):
        low, high = search.span(shares, cost)
        if low <= shares[cost] / 2 or high >= 2 * shares[cost]:
            undetermined.append(field)
            notes.append(_doubt(cost, low, high, search.scale[cost]))
    if search.far_from_saturation(shares):
        notes.append("No run is near saturation, so where scaling ends is unknown: add a run with more workers.")
    found = dict(zip(_FIELDS, [1 / float(costs[0]), *costs[1:].tolist()], strict=True))
    calibration = Calibration(**found, notes=notes)  # type: ignore[arg-type]
    return Fit(calibration, runs, rates.tolist(), mean, float(errors[worst]), undetermined)


def _doubt(cost: int, low: float, high: float, scale: float) -> str:
    if cost == _PER_LINK:
        values = f"from {format_bytes_per_s(1 / (high * scale))} "
        values += "up" if low <= _LEAST[0] else f"to {format_bytes_per_s(1 / (low * scale))}"
    else:
        least, most = (format_seconds(share * scale * (1e6 if cost == _PER_BYTE else 1)) for share in (low, high))
        values = f"from {least if low else 0} to {most}"
    return (
        f"The runs do not determine {_TITLES[cost]}: with the other costs refitted, values {values} fit about as well."
    )


class _CostFit:
    def __init__(self, replay: PastRunPredictor) -> None:
        self._replay, self._known = replay, dict[tuple[float, ...], tuple[Floats, Floats]]()
        self._shrinkage = 0.0
        in_ring = np.array([run.strategy == "all-reduce" for run in replay.runs])
        servers = np.array([run.servers for run in replay.runs])
        cycle_s = replay.workers * replay.calls / replay.measured
        turn_s = cycle_s / np.where(in_ring, 1, np.maximum(replay.workers / servers, 1))
        per_byte, per_message = (turn_s / replay.size_bytes).min(), (turn_s / replay.tensors).min()
        latency_s = (cycle_s / np.where(in_ring, 2 * replay.workers, 4)).min()
        self.scale = np.array([per_byte, latency_s, per_byte, per_message])

    def simulated(self, shares: Floats) -> tuple[Floats, Floats]:
        if (key := tuple(shares.tolist())) not in self._known:
            self._known[key] = self._replay.simulated(shares * self.scale)
        return self._known[key]

    def best(self) -> Floats:
        # A derived computing time absorbs latency, so that the closed form cannot tell the two apart.
        fixed = {_LATENCY: 0.0} if self._replay.is_anchor.any() else {}
        for start, valley in ((_SLOW_LINK, fixed | {_PER_BYTE: 0.0}), (_SLOW_HOSTS, fixed)):
            shares = _lowest(self._rough_errors, [start], valley)
            self.simulated(_lowest(self._corrected(shares), [shares], valley))
        crowds = sum(run.strategy == "async-ps" and run.workers > 1 for run in self._replay.runs)
        best = min(map(np.array, self._known), key=self._loss)
        # One model's runs err together, so they count as one observation against a cost's prior spread.
        runs_each = len(self._replay.runs) / len({run.subject for run in self._replay.runs})
        self._shrinkage = float(np.sqrt(runs_each * np.mean(np.square(self._errors(best))))) / _PRIOR_SHARE
        corrected = self._corrected(best)
        for origin in (best, np.array(_SLOW_HOSTS)):
            self.simulated(
                _lowest(lambda shares: np.append(corrected(shares), self._shrinkage * shares), [origin], fixed)
            )
        best = min(map(np.array, self._known), key=self._loss)
        for number in range(_ROUNDS if crowds <= _FEW_CROWDS else _ROUNDS // 2):
            if number == 0 or crowds <= _FEW_CROWDS:
                slopes = np.array([self._errors(best + _NUDGE * axis) - self._errors(best) for axis in np.eye(4)]).T
            before, best = self._loss(best), self._newton(best, slopes / _NUDGE)
            if self._loss(best) > 0.98 * before or before < _EXACT:
                break
        return best

    def span(self, shares: Floats, cost: int) -> tuple[float, float]:
        """The shares of one cost that fit within two standard errors, by the corrected closed form."""
        errors = self._corrected(shares)
        loss = float(np.square(errors(shares)).sum())
        limit = loss + 4 * max(loss / max((~self._replay.is_anchor).sum() - len(shares), 1), _NOISE**2)
        values = np.unique(np.clip([*_TRIED, shares[cost] / 2, shares[cost] * 2], _LEAST[cost], _MOST))

        def fits(value: float) -> bool:
            return bool(np.square(errors(_lowest(errors, [shares, _SLOW_HOSTS], {cost: value}))).sum() <= limit)

        ends = [shares[cost], shares[cost]]
        for side, outward in enumerate((values[values < shares[cost]][::-1], values[values > shares[cost]])):
            if len(outward) and fits(outward[-1]):
                ends[side] = outward[-1]
                continue
            low, high = -1, len(outward) - 1  # Bisection: the first fits and the second does not.
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if fits(outward[middle]) else (low, middle)
            ends[side] = outward[low] if low >= 0 else ends[side]
        return float(ends[0]), float(ends[1])

    def far_from_saturation(self, shares: Floats) -> bool:
        """Whether free communication would speed up no run by a tenth."""
        return bool((self._rough_errors(_LEAST) - self._rough_errors(shares)).max() < 0.1)

    def _errors(self, shares: Floats) -> Floats:
        return np.asarray(np.log(self.simulated(shares)[0] / self._replay.measured))

    def _rough_errors(self, shares: Floats) -> Floats:
        return np.asarray(np.log(self._replay.rough(shares * self.scale) / self._replay.measured))

    def _corrected(self, at: Floats) -> Callable[[Floats], Floats]:
        offsets = self._errors(at) - self._rough_errors(at)
        return lambda shares: self._rough_errors(shares) + offsets

    def _newton(self, at: Floats, slopes: Floats) -> Floats:
        errors = self._errors(at)
        for caution in (0.3, 3):
            damping = caution * np.sqrt(np.mean(np.square(errors)))  # The slopes hold only nearby.

            def linear(shares: Floats, damping: float = damping) -> Floats:
                return np.append(errors + slopes @ (shares - at), [*damping * (shares - at), *self._shrinkage * shares])

            if self._loss(step := _lowest(linear, [at])) < self._loss(at):
                return step
        return at

    def _loss(self, shares: Floats) -> float:
        return float(np.square(self._errors(shares)).sum() + np.square(np.hypot(_TIES, self._shrinkage) * shares).sum())


def _lowest(
    errors: Callable[[Floats], Floats],
    starts: Sequence[Sequence[float] | Floats],
    fixed: dict[int, float] | None = None,
) -> Floats:
    from scipy.optimize import least_squares  # type: ignore[import-untyped]

    held = np.array([(fixed or {}).get(cost, np.nan) for cost in range(len(_LEAST))])
    free = np.isnan(held)

    def whole(part: Floats) -> Floats:
        shares = held.copy()
        shares[free] = part
        return shares

    results = [
        least_squares(
            lambda part: np.append(errors(whole(part)), _TIES[free] * part),
            np.maximum(np.array(start), 2e-3)[free],
            bounds=(_LEAST[free], _MOST),
            ftol=1e-4,
            max_nfev=30,
        )
        for start in starts
    ]
    shares = whole(min(results, key=lambda result: result.cost).x)
    return np.where(shares < 1e-4, 0.0, shares)

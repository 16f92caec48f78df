"""Finds the costs that explain past runs: least squares of the logarithm of predicted over measured throughput.

A closed form is solved from a slow link and from slow hosts, corrected run by run to agree with the simulator, and
solved again. For parameter servers, Gauss-Newton steps then follow the simulator's own slopes. Noisy runs shrink all
costs alike, so that what they cannot tell apart is shared out; all-reduces are also kept from implausible costs.
Exact ties go to the link. A run is simulated about 13 times. The search is local.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats
from opweave.formats.calibration import Calibration
from opweave.predict.replay import PastRunPredictor

Errors = Callable[[Floats], Floats]


class Cost(NamedTuple):
    """The search counts it in shares: at 1, it alone would explain the run that it bounds most tightly."""

    field: str  # Of the calibration. A bandwidth's cost is its reciprocal.
    title: str
    tie: float
    slow_link: float  # The shares to start from.
    slow_hosts: float
    plausible: tuple[float, float]

    @property
    def is_bandwidth(self) -> bool:
        return self.field.endswith("bytes_per_s")


_GBIT_S = 8e-9  # A byte's time.
LINK = Cost("bandwidth_bytes_per_s", "the bandwidth", 1e-4, 0.8, 0.1, (_GBIT_S / 100, np.inf))
LATENCY = Cost("latency_s", "the latency", 3e-3, 0.01, 0.01, (0, 5e-3))
PER_BYTE = Cost("receive_s_per_byte", "the cost of receiving a megabyte", 1e-3, 0.01, 0.5, (0, 4e-9))
PER_MESSAGE = Cost("receive_s_per_message", "the cost of receiving a message", 1e-3, 0.5, 0.5, (0, 2e-3))
PAIR = LINK._replace(field="pair_bandwidth_bytes_per_s", title="the bandwidth between just two hosts")
INSIDE = Cost("host_bandwidth_bytes_per_s", "the bandwidth inside a host", 1e-3, 0.1, 0.1, (_GBIT_S / 5000, np.inf))
STRAGGLING = Cost("straggling", "how much workers straggle", 1e-3, 0.1, 0.1, (0, 0.3))

_LEAST_BANDWIDTH_SHARE, _MOST = 1e-3, 4.0
_ROUNDS, _FEW_CROWDS = 6, 3  # Asynchronous crowds are slow to simulate: with more of them, slopes are taken once.
_LEAST_RINGS = 3  # Of different sizes, for stragglers and trees to be told from the other costs.
_CLEARLY_BETTER = 0.5  # For rings to replace NCCL's trees. Their many turns can stand in for any cost of a crowd.
_PRIOR_SHARE = 0.5
_NUDGE, _EXACT = 0.03, 1e-5
_NOISE = 0.02  # No measurement is trusted beyond it.
_TRIED = np.array([0, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1, 1.5, 2, _MOST])


class CostSearch:
    def __init__(self, replay: PastRunPredictor) -> None:
        self._replay, self._known = replay, dict[tuple[float, ...], tuple[Floats, Floats]]()
        self._shrinkage = 0.0
        self._has_trees: bool | None = None
        scales = _scales(replay)
        self.costs, self.scale = list(scales), np.array(list(scales.values()))
        self.least = np.array([_LEAST_BANDWIDTH_SHARE if cost.is_bandwidth else 0.0 for cost in self.costs])
        self._ties = np.array([cost.tie for cost in self.costs])
        self._slow_link = np.array([cost.slow_link for cost in self.costs])
        self._slow_hosts = np.array([cost.slow_hosts for cost in self.costs])
        # An all-reduce waits for its link and its stragglers. A server's time may as well be its own.
        expected = (LINK, PAIR, STRAGGLING) if replay.in_ring.all() else ()
        self._is_shrunk = np.array([cost not in expected for cost in self.costs])
        # A server that parses its messages, as gRPC's do, may be slower than any network and any collective.
        self._plausible = np.array([cost.plausible if expected else (0, np.inf) for cost in self.costs]).T

    def calibration(self, shares: Floats) -> Calibration:
        values = zip(self.costs, (shares * self.scale).tolist(), strict=True)
        fields = {cost.field: 1 / value if cost.is_bandwidth else value for cost, value in values}
        return Calibration(**fields, has_trees=self._has_trees)

    def simulated(self, shares: Floats) -> tuple[Floats, Floats]:
        if (key := tuple(shares.tolist())) not in self._known:
            self._known[key] = self._replay.simulated(self.calibration(shares))
        return self._known[key]

    def best(self) -> Floats:
        replay = self._replay
        # A derived computing time absorbs latency, so that the closed form cannot tell the two apart.
        fixed = {LATENCY: 0.0} if replay.is_anchor.any() and not replay.in_ring.all() else {}
        if STRAGGLING in self.costs:
            self._has_trees = self._rough_loss_with(False) > _CLEARLY_BETTER * self._rough_loss_with(True)
        for start, valley in ((self._slow_link, fixed | {PER_BYTE: 0.0}), (self._slow_hosts, fixed)):
            shares = self._lowest(self._rough_errors, [start], valley)
            self.simulated(self._lowest(self._corrected(shares), [shares], valley))
        best = self._best_known()
        # One model's runs err together, so they count as one observation against a cost's prior spread.
        runs_each = len(replay.runs) / len({run.subject for run in replay.runs})
        self._shrinkage = float(np.sqrt(runs_each * np.mean(np.square(self._errors(best))))) / _PRIOR_SHARE
        corrected = self._with_prior(self._corrected(best))
        for origin in (best, self._slow_hosts):
            self.simulated(self._lowest(corrected, [origin], fixed))
        best = self._best_known()
        if replay.in_ring.all():  # The closed form has nearly the simulator's slopes.
            self.simulated(self._lowest(self._with_prior(self._corrected(best)), [best]))
            return self._best_known()
        return self._polished(best)

    def span(self, shares: Floats, number: int) -> tuple[Floats, Floats]:
        """The fits with the least and the most of one cost within two standard errors, by the corrected closed form."""
        errors = self._corrected(shares)
        loss = float(np.square(errors(shares)).sum())
        limit = loss + 4 * max(loss / max((~self._replay.is_anchor).sum() - len(shares), 1), _NOISE**2)
        own = shares[number]
        values = np.unique(np.clip([*_TRIED, own / 2, own * 2], self.least[number], _MOST))

        def refitted(value: float) -> Floats | None:
            others = self._lowest(errors, [shares, self._slow_hosts], {self.costs[number]: value})
            return others if np.square(errors(others)).sum() <= limit else None

        def farthest(outward: Floats) -> Floats:
            found, low, high = shares, -1, len(outward)  # Bisection: the first fits and the second does not.
            middle = high - 1
            while high - low > 1:
                if (others := refitted(outward[middle])) is None:
                    high = middle
                else:
                    found, low = others, middle
                middle = (low + high) // 2
            return found

        return farthest(values[values < own][::-1]), farthest(values[values > own])

    def beyond_computing(self, shares: Floats) -> Floats:
        """By run: the share of its step that free communication would save."""
        return np.asarray(1 - np.exp(self._rough_errors(shares) - self._rough_errors(self.least)))

    def _rough_loss_with(self, has_trees: bool) -> float:
        self._has_trees = has_trees
        shares = self._lowest(self._rough_errors, [self._slow_link, self._slow_hosts])
        return float(np.square(self._rough_errors(shares)).sum())

    def _best_known(self) -> Floats:
        return min(map(np.array, self._known), key=self._loss)

    def _polished(self, best: Floats) -> Floats:
        crowds = sum(run.strategy == "async-ps" and run.workers > 1 for run in self._replay.runs)
        for number in range(_ROUNDS if crowds <= _FEW_CROWDS else _ROUNDS // 2):
            if number == 0 or crowds <= _FEW_CROWDS:
                nudged = np.array([self._errors(best + _NUDGE * axis) for axis in np.eye(len(best))])
                slopes = (nudged - self._errors(best)).T / _NUDGE
            before, best = self._loss(best), self._newton(best, slopes)
            if self._loss(best) > 0.98 * before or before < _EXACT:
                break
        return best

    def _errors(self, shares: Floats) -> Floats:
        return np.asarray(np.log(self.simulated(shares)[0] / self._replay.measured))

    def _rough_errors(self, shares: Floats) -> Floats:
        return np.asarray(np.log(self._replay.rough(self.calibration(shares)) / self._replay.measured))

    def _corrected(self, at: Floats) -> Errors:
        offsets = self._errors(at) - self._rough_errors(at)
        return lambda shares: self._rough_errors(shares) + offsets

    def _prior(self, shares: Floats) -> Floats:
        values = np.maximum(shares * self.scale, 1e-30)
        implausible = np.log(values / np.clip(values, *self._plausible))
        penalties: Floats = np.append(np.where(self._is_shrunk, shares, 0), _PRIOR_SHARE * implausible)
        return self._shrinkage * penalties

    def _with_prior(self, errors: Errors) -> Errors:
        return lambda shares: np.append(errors(shares), self._prior(shares))

    def _newton(self, at: Floats, slopes: Floats) -> Floats:
        errors = self._errors(at)
        for caution in (0.3, 3):
            damping = caution * np.sqrt(np.mean(np.square(errors)))  # The slopes hold only nearby.

            def linear(shares: Floats, damping: float = damping) -> Floats:
                return np.append(errors + slopes @ (shares - at), damping * (shares - at))

            if self._loss(step := self._lowest(self._with_prior(linear), [at])) < self._loss(at):
                return step
        return at

    def _loss(self, shares: Floats) -> float:
        return float(np.square([*self._errors(shares), *self._prior(shares), *self._ties * shares]).sum())

    def _lowest(self, errors: Errors, starts: Sequence[Floats], fixed: dict[Cost, float] | None = None) -> Floats:
        from scipy.optimize import least_squares  # type: ignore[import-untyped]

        held = np.array([(fixed or {}).get(cost, np.nan) for cost in self.costs])
        free = np.isnan(held)

        def whole(part: Floats) -> Floats:
            shares = held.copy()
            shares[free] = part
            return shares

        results = [
            least_squares(
                lambda part: np.append(errors(whole(part)), self._ties[free] * part),
                np.clip(start, 2e-3, _MOST)[free],
                bounds=(self.least[free], _MOST),
                ftol=1e-4,
                max_nfev=30,
            )
            for start in starts
        ]
        shares = whole(min(results, key=lambda result: result.cost).x)
        return np.where(shares < 1e-4, 0.0, shares)


def _scales(replay: PastRunPredictor) -> dict[Cost, float]:
    """The costs that these runs can say something about, each with its size at a share of 1."""
    in_ring, workers, hosts = replay.in_ring, replay.workers, replay.hosts
    servers = np.array([run.servers for run in replay.runs])
    cycle_s = workers * replay.calls / replay.measured
    turn_s = cycle_s / np.where(in_ring, 1, np.maximum(workers / servers, 1))
    crosses = ~in_ring | (hosts > 1)
    if not crosses.any():
        crosses = ~crosses
    per_byte = turn_s / replay.size_bytes
    scales = {
        LINK: per_byte[crosses].min(),
        LATENCY: (cycle_s / np.where(in_ring, 2 * workers, 4))[crosses].min(),
        PER_BYTE: per_byte[crosses].min(),
        PER_MESSAGE: (turn_s / replay.tensors)[crosses].min(),
    }
    if (pairs := in_ring & (hosts == 2)).any() and (in_ring & (hosts > 2)).any():
        scales[PAIR] = per_byte[pairs].min()
    if (shared := in_ring & (workers > hosts)).any():
        scales[INSIDE] = per_byte[shared].min()
    if len(set(workers[in_ring & (workers > 1)])) >= _LEAST_RINGS:
        scales[STRAGGLING] = STRAGGLING.plausible[1]
    return scales

"""Fits a calibration to past runs, and says how far to trust it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes_per_s, format_seconds
from opweave.formats.calibration import Calibration
from opweave.formats.past_runs import PastRun
from opweave.predict.cost_search import PER_BYTE, STRAGGLING, CostSearch
from opweave.predict.replay import PastRunPredictor
from opweave.predict.uncertainty import COMPUTING_ERROR

_POOR = 0.15  # A mean error above it is flagged.
_UNSATURATED = 0.1  # The share of a step that free communication would save.
_TELLING = 0.1  # How far two fits must disagree about a run for it to decide between them.
_PROPOSED_WORKERS = (1, 2, 4, 8, 16, 32, 64)
_PROPOSED_MODELS = 8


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
    search = CostSearch(replay)
    shares = search.best()
    rates, compute_s = search.simulated(shares)
    errors = np.abs(rates / replay.measured - 1)
    mean = float(errors[~replay.is_anchor].mean())
    notes = notes_on_errors(runs, errors, mean)
    if not all(run.profile for run in runs):
        notes.append("A model without a profile is taken as equal layers and tensors, a third of its time forward.")
    notes += [
        f"The computing time of {runs[number].model or 'the model'}, {format_seconds(compute_s[number])}, is derived "
        f"from its run with 1 worker on line {runs[number].line}, which the mean error leaves out."
        for number in np.flatnonzero(replay.is_anchor).tolist()
    ]
    undetermined, proposals = [], _Proposals(runs, compute_s)
    for number, cost in enumerate(search.costs):
        low, high = search.span(shares, number)
        if low[number] <= shares[number] / 2 or high[number] >= 2 * shares[number]:
            undetermined.append(cost.field)
            only_this = np.where(np.arange(len(low)) == number, high, low)
            remedy = proposals.deciding(*map(search.calibration, (low, high, only_this)))
            notes.append(f"{_doubt(search, number, low[number], high[number])} {remedy}")
    beyond_computing = search.beyond_computing(shares)
    if beyond_computing.max() < _UNSATURATED:
        notes.append("No run is near saturation, so where scaling ends is unknown: add a run with more workers.")
    calibration = search.calibration(shares)
    calibration.notes = notes
    if replay.in_ring.all() and replay.hosts.max() == 1:
        calibration.hosts = 1
    if telling.sum() > len(shares) and beyond_computing.max() >= _UNSATURATED:
        residuals = np.log(rates / replay.measured)
        calibration.error = _network_error(residuals[telling], beyond_computing[telling], len(shares))
    return Fit(calibration, runs, rates.tolist(), mean, float(errors.max()), undetermined)


def notes_on_errors(runs: Sequence[PastRun], errors: Floats, mean: float) -> list[str]:
    notes = [
        f"Fitted to {len(runs)} past run{'s' * (len(runs) > 1)}, with a mean error of {mean:.1%}; the worst is "
        f"{errors.max():.1%}, on line {runs[int(errors.argmax())].line}. Other runs may be predicted less well."
    ]
    if mean > _POOR:
        notes.append("The fit is poor: check that all runs used one kind of host and network.")
    return notes


def _network_error(residuals: Floats, beyond_computing: Floats, fitted: int) -> float:
    """What the error of computing times leaves unexplained, for a step that is all communication."""
    variance = np.square(residuals).sum() / (len(residuals) - fitted)
    unexplained = max(variance - np.mean(np.square((1 - beyond_computing) * COMPUTING_ERROR)), 0.0)
    return min(float(np.sqrt(unexplained / np.mean(np.square(beyond_computing)))), 1.0)


def _doubt(search: CostSearch, number: int, low: float, high: float) -> str:
    cost, scale = search.costs[number], search.scale[number]
    if cost.is_bandwidth:
        values = f"from {format_bytes_per_s(1 / (high * scale))} "
        values += "up" if low <= search.least[number] else f"to {format_bytes_per_s(1 / (low * scale))}"
    elif cost is STRAGGLING:
        values = f"from {low * scale:.0%} to {high * scale:.0%}"
    else:
        least, most = (format_seconds(share * scale * (1e6 if cost is PER_BYTE else 1)) for share in (low, high))
        values = f"from {least if low else 0} to {most}"
    return f"The runs do not determine {cost.title}: with the other costs refitted, values {values} fit about as well."


class _Proposals:
    """Runs that could be made with the same models, strategies and hosts."""

    def __init__(self, runs: Sequence[PastRun], compute_s: Floats) -> None:
        models = {
            run.subject: run if run.profile else replace(run, compute_s=seconds)
            for run, seconds in zip(runs, compute_s.tolist(), strict=True)
        }
        strategies = dict.fromkeys(run.strategy for run in runs)
        host_sizes = sorted({1, max(max(run.hosts) for run in runs)})
        self._runs = [
            replace(run, strategy=strategy, workers=workers, per_host=(size,) * (workers // size))
            for workers, size, run, strategy in product(
                _PROPOSED_WORKERS, host_sizes, list(models.values())[:_PROPOSED_MODELS], strategies
            )
            if workers % size == 0
        ]
        self._replay = PastRunPredictor(self._runs)

    def deciding(self, fit: Calibration, *rivals: Calibration) -> str:
        """Names the smallest run on which a fit clearly disagrees with all its rivals."""
        gaps = np.min([np.abs(np.log(self._replay.rough(fit) / self._replay.rough(rival))) for rival in rivals], axis=0)
        if gaps.max() < _TELLING:
            return f"It matters little to these models on up to {_PROPOSED_WORKERS[-1]} workers."
        run = self._runs[int(np.argmax(gaps >= max(_TELLING, gaps.max() / 2)))]
        where = f", {run.hosts[0]} on each host" if run.hosts[0] > 1 else ""
        return f"To pin it down, run {run.model or 'the model'} under {run.strategy} with workers={run.workers}{where}."

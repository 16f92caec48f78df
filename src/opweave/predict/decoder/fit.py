"""Fits the GPUs' costs to past runs of language models.

Each cost has a log-normal prior round its default, so a few runs move only the costs that they can tell about. A run's
error counts by its square when it is small and by its size when it is large, so one odd run does not spoil the rest.
The search is local, and simulates each run about 200 times.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_costs

from opweave.core.arrays import Floats
from opweave.core.cluster import Cluster
from opweave.core.errors import OpweaveError
from opweave.formats.calibration import Calibration
from opweave.formats.gpu_costs import GpuCosts
from opweave.formats.opening import blamed_on
from opweave.formats.past_runs import PastRun
from opweave.predict.decoder.gpus import with_data_sheets
from opweave.predict.decoder.model import USUAL_SCHEDULE, DecoderModel
from opweave.predict.fit import Fit, notes_on_errors
from opweave.predict.point import Job
from opweave.predict.site import Site
from opweave.simulator.events import expect_tasks

SPREADS = {  # The standard deviations of the costs' logarithms, before any run.
    "product_share": 0.2,
    "product_side": 0.7,
    "attention_share": 0.4,
    "memory_share": 0.4,
    "update_share": 0.6,
    "kernel_s": 1.0,
    "launch_s": 0.8,
    "inside_share": 0.5,
    "inside_latency_s": 0.8,
    "network_share": 0.6,
    "network_latency_s": 1.0,
    "congestion": 1.0,
    "blocking": 0.8,
    "straggling": 0.8,
    "launch_straggling": 0.8,
}
_GUESSED_BYTES_PER_S, _GUESSED_SPREAD = 100e9, 1.5  # For a cluster that gives no bandwidth.
_RUN_ERROR = 0.04
_MODEL_ERROR = 0.05  # What the runs of some models cannot say about another.
_DEVIATIONS_PER_MEAN_ERROR = math.sqrt(math.pi / 2)  # Of a normal distribution.
_RUNS_TO_HALVE_DOUBT = 3
_LOOSE = 0.8  # Of its prior spread.
_SUSPICIOUS, _IMPOSSIBLE = 4, 10  # Ratios to the prediction from data sheets.
_BEYOND_THE_PEAK = 1.1
_UNIT = "steps_per_s counts micro-batches: the cluster's tokens a second, over batch_size times sequence_length."
_FARTHEST = 12  # In spreads.
_TASKS_FOR_A_RUN = 200_000


def model_of_run(run: PastRun, site: Site) -> DecoderModel:
    assert run.decoder and run.training
    schedule, calls = run.schedule or USUAL_SCHEDULE, run.accumulate or 1
    job = Job(run.strategy, accumulate=calls, microbatches=run.microbatches, schedule=schedule, replicas=run.replicas)
    gpus = site.for_job(run.workers)
    if run.per_host:
        hosts = np.repeat(np.arange(len(run.per_host)), run.per_host).tolist()
        placed = (replace(gpu, host=host) for gpu, host in zip(gpus.devices, hosts, strict=True))
        gpus = replace(gpus, devices=tuple(placed))
    site = replace(site, cluster=with_data_sheets(gpus, run.training.precision))
    with blamed_on(f"line {run.line}"):
        return DecoderModel(run.decoder, run.training, job, site, run.workers)


def fit_gpu_costs(runs: Sequence[PastRun], cluster: Cluster) -> Fit:
    from scipy.optimize import least_squares  # type: ignore[import-untyped]

    prior, spreads = GpuCosts(kind=cluster.devices[0].kind), dict(SPREADS)
    if is_guessed := cluster.network.bytes_per_s == math.inf:
        cluster = replace(cluster, network=replace(cluster.network, bytes_per_s=_GUESSED_BYTES_PER_S))
        spreads["network_share"] = _GUESSED_SPREAD
    models = [model_of_run(run, Site(cluster)) for run in runs]
    measured = np.array([run.steps_per_s for run in runs])
    expect_tasks(len(runs) * _TASKS_FOR_A_RUN)
    _require_possible(runs, models, prior)

    def costs_at(distances: Floats) -> GpuCosts:
        pairs = zip(spreads.items(), distances.tolist(), strict=True)
        return replace_costs(
            prior, **{name: getattr(prior, name) * math.exp(spread * far) for (name, spread), far in pairs}
        )

    def rates_at(distances: Floats) -> Floats:
        costs = costs_at(distances)
        return np.array([model.batches / model.step_s(costs) for model in models])

    def penalties(distances: Floats) -> Floats:
        errors = np.log(rates_at(distances) / measured) / _RUN_ERROR
        return np.append(errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2))), distances)

    found = least_squares(penalties, np.zeros(len(spreads)), bounds=(-_FARTHEST, _FARTHEST), ftol=1e-3, max_nfev=30)
    rates, variances = rates_at(found.x), np.diag(np.linalg.inv(found.jac.T @ found.jac))
    error = _error_of(np.log(rates / measured), fitted=float((1 - variances).sum()), unfitted=prior.error)
    errors = np.abs(rates / measured - 1)
    loose = [name for name, variance in zip(spreads, variances, strict=True) if variance > _LOOSE**2]
    notes = notes_on_errors(runs, errors, float(errors.mean()))
    costs, bytes_per_s = replace_costs(costs_at(found.x), error=min(error, 1.0)), cluster.network.bytes_per_s
    if np.median(rates_at(np.zeros(len(spreads))) / measured) > _SUSPICIOUS:
        notes.append(f"The runs are far slower than these GPUs usually are. {_UNIT}")
    if costs.product_share > _BEYOND_THE_PEAK:
        notes.append("The fit puts products above the GPUs' peak. Check the cluster's kind, and each run's columns.")
    if is_guessed:  # The share must also hold for a cluster that gives its bandwidth.
        bytes_per_s *= costs.network_share / prior.network_share
        costs = replace_costs(costs, network_share=prior.network_share)
    calibration = Calibration(
        bandwidth_bytes_per_s=bytes_per_s,
        latency_s=cluster.network.latency_s,
        hosts=max(model.grid.hosts for model in models),
        gpu=costs,
        notes=notes,
    )
    return Fit(calibration, runs, rates.tolist(), float(errors.mean()), float(errors.max()), loose)


def _require_possible(runs: Sequence[PastRun], models: Sequence[DecoderModel], usual: GpuCosts) -> None:
    for run, model in zip(runs, models, strict=True):
        if (ratio := run.steps_per_s * model.step_s(usual) / model.batches) > _IMPOSSIBLE:
            raise OpweaveError(f"line {run.line} is {ratio:,.0f} times as fast as these GPUs usually are. {_UNIT}")


def _error_of(residuals: Floats, fitted: float, unfitted: float) -> float:
    """`fitted` counts the costs that the runs have moved. A few runs can be met exactly, so they prove little."""
    count, spread = len(residuals), _DEVIATIONS_PER_MEAN_ERROR * np.abs(residuals).mean()
    doubt = unfitted**2 * _RUNS_TO_HALVE_DOUBT / (_RUNS_TO_HALVE_DOUBT + count)
    variance = (count * spread**2 + doubt) / (max(count - fitted, 0) + 1)
    return math.hypot(math.sqrt(variance), _MODEL_ERROR)

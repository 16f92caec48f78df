"""Predicts past runs under given costs: by simulation, and by a closed form that is rough but cheap."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.formats.assemble import assemble
from opweave.formats.layer_table import read_layer_table
from opweave.formats.opening import blamed_on
from opweave.formats.past_runs import PastRun
from opweave.formats.read import read_graph
from opweave.predict.curve import Model, model_of
from opweave.predict.point import Job
from opweave.predict.serving import ServingModel
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep, step_of

_LAYERS = 32
_LEAST_COMPUTE = 1e-3  # Of a step, where communication alone would take all of it.
_KNEE = 8  # How sharply the slowest of overlapping things takes over.
_BUCKETS = 4


@cache
def even_step(parameter_bytes: int, tensors: int) -> WorkerStep:
    """A second of computing in equal layers, a third of it forward, with equal tensors."""
    layers = min(tensors, _LAYERS)
    rows = "".join(f"layer{number},{1e3 / 3 / layers:.9f},0,{2e3 / 3 / layers:.9f},1\n" for number in range(layers))
    step = step_of(assemble(read_layer_table(f"name,forward_ms,input_grad_ms,weight_grad_ms,parameter_bytes\n{rows}")))
    borders = [parameter_bytes * number // tensors for number in range(tensors + 1)]
    weights = (
        replace(step.weights[number * layers // tensors], size_bytes=borders[number + 1] - borders[number])
        for number in range(tensors)
    )
    return replace(step, weights=tuple(weights))


class PastRunPredictor:
    """Costs are seconds: per byte of a link, of latency, per byte received, and per message received."""

    def __init__(self, runs: Sequence[PastRun]) -> None:
        self.runs, read = runs, cache(_read_step)
        self._steps, self._jobs = list[WorkerStep](), list[Job]()
        for run in runs:
            try:
                step = read(run.profile) if run.profile else even_step(run.parameter_bytes, run.tensors)
            except OpweaveError as error:
                raise OpweaveError(f"line {run.line}: {error}") from None
            calls = run.accumulate or step.workload.file.profile.accumulate
            self._steps.append(step)
            self._jobs.append(Job(run.strategy, run.servers, calls, "auto" if run.profile else "arrival"))
        alone = {run.subject: number for number, run in reversed(list(enumerate(runs))) if run.workers == 1}
        self._anchors = np.array([alone[run.subject] if run.lacks_compute else -1 for run in runs])
        self.is_anchor = self._anchors == np.arange(len(runs))  # It gives its model's computing time.
        self.measured = np.array([run.steps_per_s for run in runs])
        self.workers = np.array([run.workers for run in runs])
        self.calls, self._servers = np.array([(job.accumulate, job.servers) for job in self._jobs]).T
        self.size_bytes, self.tensors, self._compute_s, self._loading_s, self._update_s = np.array(
            [
                (step.weight_bytes, len(step.weights), step.compute_s, step.loading_s, step.update_s)
                for step in self._steps
            ]
        ).T
        self._compute_s *= [1 if run.profile else run.compute_s or 1 for run in runs]
        self._in_ring, self._in_step = (
            np.array([run.strategy == name for run in runs]) for name in ("all-reduce", "sync-ps")
        )

    def simulated(self, costs: Floats) -> tuple[Floats, Floats]:
        """Each run's steps per second, and its computing time."""
        per_link, latency_s, per_byte, per_message = costs.tolist()
        site = Site.uniform(
            *(Link(1 / s if s else math.inf, fixed) for s, fixed in ((per_link, latency_s), (per_byte, per_message)))
        )
        compute_s, models = self._compute_s.copy(), dict[object, Model]()
        for anchor in np.flatnonzero(self.is_anchor).tolist():
            compute_s[self._anchors == anchor] = _solved(
                lambda seconds, anchor=anchor: 1 / self._model(anchor, seconds, site).predict(1).steps_per_s,  # type: ignore[misc]
                1 / self.measured[anchor],
            )
        rates = []
        for number, (run, job) in enumerate(zip(self.runs, self._jobs, strict=True)):
            if (run.subject, job) not in models:
                models[run.subject, job] = self._model(number, compute_s[number], site)
            if isinstance(model := models[run.subject, job], ServingModel):
                model.expect(10 * len(self.runs))
            rates.append(model.predict(run.workers).steps_per_s)
        return np.array(rates), compute_s

    def rough(self, costs: Floats) -> Floats:
        compute_s, derived = self._compute_s, self._anchors >= 0
        if derived.any():
            compute_s = np.where(derived, 1 / self.measured[self._anchors], compute_s)
            least_s = _LEAST_COMPUTE * compute_s
            for _ in range(4):
                excess_s = (1 / self._rough(costs, compute_s) - 1 / self.measured)[self._anchors]
                compute_s = np.maximum(compute_s - excess_s * derived, least_s)
        return self._rough(costs, compute_s)

    def _model(self, number: int, compute_s: float, site: Site) -> Model:
        step = self._steps[number]
        if not self.runs[number].profile:
            step = replace(step, samples_s=step.samples_s * compute_s)
        return model_of(step, site, self._jobs[number])

    def _rough(self, costs: Floats, compute_s: Floats) -> Floats:
        per_link, latency_s, per_byte, per_message = costs
        workers = self.workers
        forward_s = compute_s / 3
        backward_s = 2 * compute_s / 3
        link_s, host_s = per_link * self.size_bytes, per_byte * self.size_bytes + per_message * self.tensors
        rest_s = (self.calls - 1) * compute_s + self.calls * self._loading_s
        at_once = np.where(self._in_step, np.maximum(workers / self._servers, 1), 1)
        server_s = (host_s + self._update_s / np.where(self._in_step, workers, 1)) / self._servers
        cycle_s = rest_s + 4 * latency_s + _slowest(forward_s + host_s, at_once * link_s)
        cycle_s += _slowest(backward_s, at_once * link_s, np.where(self._in_step, workers, 1) * server_s)
        crowd_s = _slowest(cycle_s, workers * link_s / self._servers, workers * server_s)
        # The fewer the tensors, the less can overlap.
        serial_s = rest_s + 4 * latency_s + compute_s + host_s + 2 * at_once * link_s + workers * server_s
        cycle_s += (serial_s - cycle_s) / self.tensors
        turns = 2 * (workers - 1)
        ring_s = rest_s + forward_s + self._update_s + turns * (per_byte * self.size_bytes / workers + per_message)
        sending_s = turns * (link_s / workers + np.minimum(self.tensors, _BUCKETS) * latency_s)
        overlapped_s = _slowest(backward_s, sending_s)
        ring_s += overlapped_s + (backward_s + sending_s - overlapped_s) / self.tensors
        rates: Floats = (
            workers * self.calls / np.where(self._in_ring, ring_s, np.where(self._in_step, cycle_s, crowd_s))
        )
        return rates


def _read_step(path: Path) -> WorkerStep:
    workload = read_graph(path)
    with blamed_on(path):
        step = step_of(workload)
        step.require_weights()
    return step


def _slowest(*times_s: Floats) -> Floats:
    return np.asarray(sum(time_s**_KNEE for time_s in times_s) ** (1 / _KNEE))


def _solved(step_s: Callable[[float], float], target_s: float) -> float:
    """The computing time with which a step takes `target_s`."""
    from scipy.optimize import brentq  # type: ignore[import-untyped]

    excess_s, least_s = cache(lambda seconds: step_s(seconds) - target_s), _LEAST_COMPUTE * target_s
    if excess_s(least_s) >= 0:
        return least_s
    return float(brentq(excess_s, least_s, 1.01 * target_s, xtol=1e-4 * target_s))

"""Predicts past runs under given costs: by simulation, and by a closed form that is rough but cheap."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Cluster, Device
from opweave.core.errors import OpweaveError
from opweave.formats.assemble import assemble
from opweave.formats.calibration import Calibration
from opweave.formats.layer_table import read_layer_table
from opweave.formats.opening import blamed_on
from opweave.formats.past_runs import PastRun
from opweave.formats.read import read_graph
from opweave.predict.all_reduce import AllReduceModel
from opweave.predict.point import Job
from opweave.predict.reduction import USUAL_BUCKETS
from opweave.predict.serving import ServingModel
from opweave.predict.site import Site, expected_maximum
from opweave.predict.step import WorkerStep, step_of

_LAYERS, _MOST_BUCKETS = 32, 24
_LEAST_COMPUTE = 1e-3  # Of a step, where communication alone would take all of it.
_KNEE = 8  # How sharply the slowest of overlapping things takes over.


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


def step_of_run(run: PastRun, compute_s: float) -> WorkerStep:
    """For a run without a profile."""
    step = even_step(run.parameter_bytes, run.tensors)
    return replace(step, samples_s=step.samples_s * compute_s)


class PastRunPredictor:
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
        self.hosts = np.array([len(run.hosts) for run in runs])
        self._slowest = np.array([expected_maximum(run.workers) for run in runs])
        self.calls, self._servers = np.array([(job.accumulate, job.servers) for job in self._jobs]).T
        self.size_bytes, self.tensors, self._compute_s, self._loading_s, self._update_s = np.array(
            [
                (step.weight_bytes, len(step.weights), step.compute_s, step.loading_s, step.update_s)
                for step in self._steps
            ]
        ).T
        self._compute_s *= [1 if run.profile else run.compute_s or 1 for run in runs]
        self.in_ring, self._in_step = (
            np.array([run.strategy == name for run in runs]) for name in ("all-reduce", "sync-ps")
        )

    def simulated(self, costs: Calibration) -> tuple[Floats, Floats]:
        """Each run's steps per second, and its computing time."""
        compute_s = self._compute_s.copy()
        for anchor in np.flatnonzero(self.is_anchor).tolist():
            compute_s[self._anchors == anchor] = _solved(
                lambda seconds, anchor=anchor: 1 / self._rate(anchor, seconds, costs, {}),  # type: ignore[misc]
                1 / self.measured[anchor],
            )
        models: _Models = {}
        rates: dict[object, float] = {}
        keys = []
        for number, (run, job) in enumerate(zip(self.runs, self._jobs, strict=True)):
            # A ring takes as long however its workers are divided among as many hosts.
            keys.append((run.subject, job, run.workers, len(run.hosts) if self.in_ring[number] else run.hosts))
            if keys[-1] not in rates:
                rates[keys[-1]] = self._rate(number, compute_s[number], costs, models)
        return np.array([rates[key] for key in keys]), compute_s

    def rough(self, costs: Calibration) -> Floats:
        compute_s, derived = self._compute_s, self._anchors >= 0
        if derived.any():
            compute_s = np.where(derived, 1 / self.measured[self._anchors], compute_s)
            least_s = _LEAST_COMPUTE * compute_s
            for _ in range(4):
                excess_s = (1 / self._rough(costs, compute_s) - 1 / self.measured)[self._anchors]
                compute_s = np.maximum(compute_s - excess_s * derived, least_s)
        return self._rough(costs, compute_s)

    def _rate(self, number: int, compute_s: float, costs: Calibration, models: "_Models") -> float:
        run, job, step = self.runs[number], self._jobs[number], self._steps[number]
        hosts = np.repeat(np.arange(len(run.hosts)), run.hosts).tolist()
        inside = costs.host_bandwidth_bytes_per_s or np.inf
        cluster = Cluster(tuple(Device("worker", host, host_bytes_per_s=inside) for host in hosts), costs.network)
        key = run.subject, job, () if self.in_ring[number] else run.per_host
        if key not in models:
            step = step if run.profile else step_of_run(run, compute_s)
            models[key] = (AllReduceModel if self.in_ring[number] else ServingModel)(step, Site(cluster, costs), job)
        if isinstance(model := models[key], AllReduceModel):
            return model.predict(run.workers, cluster).steps_per_s
        model.expect(10 * len(self.runs))
        return model.predict(run.workers).steps_per_s

    def _rough(self, costs: Calibration, compute_s: Floats) -> Floats:
        per_link, latency_s = 1 / costs.bandwidth_bytes_per_s, costs.latency_s
        per_byte, per_message = costs.receive_s_per_byte, costs.receive_s_per_message
        compute_s = compute_s * (1 + costs.straggling * self._slowest * (self.in_ring | self._in_step))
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
        cycle_s = np.where(self._in_step, cycle_s, crowd_s)
        rates: Floats = workers * self.calls / np.where(self.in_ring, rest_s + self._ring_s(costs, compute_s), cycle_s)
        return rates

    def _ring_s(self, costs: Calibration, compute_s: Floats) -> Floats:
        workers, crosses, backward_s = self.workers, self.hosts > 1, 2 * compute_s / 3
        turns, buckets = 2 * (workers - 1), np.minimum(self.tensors, USUAL_BUCKETS)
        pair = costs.pair_bandwidth_bytes_per_s or costs.bandwidth_bytes_per_s
        between = np.where(self.hosts == 2, 1 / pair, 1 / costs.bandwidth_bytes_per_s) * crosses
        inside = (workers > self.hosts) / (costs.host_bandwidth_bytes_per_s or np.inf)
        link_s, latency_s = np.maximum(between, inside) * self.size_bytes, buckets * costs.latency_s * crosses
        byte_s, message_s = costs.receive_s_per_byte * self.size_bytes, buckets * costs.receive_s_per_message
        sending_s, receiving_s = turns * (link_s / workers + latency_s), turns * (byte_s / workers + message_s)
        if costs.has_trees:
            levels = np.ceil(np.log2(self.hosts))
            in_trees_s = 2 * (link_s + levels * latency_s)
            receiving_s = np.where(in_trees_s < sending_s, 2 * (byte_s + levels * message_s), receiving_s)
            sending_s = np.minimum(sending_s, in_trees_s)
        backward_s = backward_s + receiving_s * crosses
        overlapped_s = _slowest(backward_s, sending_s)
        unhidden_s = (backward_s + sending_s - overlapped_s) / np.minimum(self.tensors, _MOST_BUCKETS)
        return np.asarray(compute_s / 3 + self._update_s + overlapped_s + unhidden_s)


_Models = dict[object, AllReduceModel | ServingModel]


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

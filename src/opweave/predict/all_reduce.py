"""Throughput of data parallelism, with the buckets and order that `DataParallel` would plan.

An all-reduce begins when the last worker has its bucket. Workers draw profiled steps at random, so stragglers count.
"""

import math

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Cluster
from opweave.core.picture import Picture
from opweave.planners.data_parallel import BucketPlan, ExchangeProblem, backward_groups, ranked_exchanges, rows_of_steps
from opweave.predict import point
from opweave.predict.point import ALL_LINKS, Job, Point, picture, summarised
from opweave.predict.reduction import reduction_among
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep
from opweave.simulator.events import TaskTimes, run_tasks
from opweave.simulator.tasks import Tasks

_STEPS, _WARM_UP = 6, 2
_MOST_SIMULATED = 48  # The slowest. More would hardly change the worst of their draws.
_TASKS_FOR_A_POINT = 40_000
_LEAST_RUNS = 3
_MOST_RUNS = 24


class AllReduceModel:
    def __init__(self, step: WorkerStep, site: Site, job: Job) -> None:
        step.require_weights()
        self._step = step
        self._site = site
        self._job = job
        self._exchanges: dict[object, BucketPlan] = {}

    def predict(self, workers: int, cluster: Cluster | None = None) -> Point:
        """`cluster` has exactly the workers, if they are not the site's first."""
        step = self._step
        job = self._job
        cluster = cluster or self._site.for_job(workers)
        slowdown = np.sort(self._site.slowdowns(step, cluster, workers))[-_MOST_SIMULATED:]
        slowdown *= self._site.waiting_factor(workers)
        link, host = reduction_among(range(workers), cluster, self._site, step)
        seconds = (np.array(step.seconds) * slowdown[-1]).tolist()
        shards = workers if job.shard_optimizer else 0
        overheads = self._site.overheads_of(step)
        problem = ExchangeProblem(
            step.graph, seconds, step.weights, link, host, math.inf, job.defer_updates, overheads, shards
        )
        costs = 1 / link.bytes_per_s, link.latency_s, slowdown[-1]
        alike = tuple(round(3 * math.log2(cost or 1e-30)) for cost in costs)
        if alike not in self._exchanges:
            self._exchanges[alike] = ranked_exchanges(problem, "auto" if job.defer_updates else "in-order")[0]
        exchange = self._exchanges[alike]
        ring = _Ring(step, job, problem, exchange, slowdown)
        runs = min(max(_TASKS_FOR_A_POINT // ring.size, _LEAST_RUNS), _MOST_RUNS) if len(step.samples_s) > 1 else 1
        generator, batches = np.random.default_rng(workers), workers * job.accumulate
        rate, interval = summarised([batches / ring.period_s(generator) for _ in range(runs)])
        parts_s = {
            point.COMPUTE: (step.compute_s * job.accumulate + step.update_s / (shards or 1)) * slowdown[-1],
            point.LOADING: step.loading_s * job.accumulate,
            point.WORKER_LINKS: step.weight_bytes / min(link.bytes_per_s, host.bytes_per_s),
            point.LATENCY: len(exchange.buckets) * link.latency_s,
        }
        shares = {name: min(float(part_s) * rate / batches, 1.0) for name, part_s in parts_s.items()}
        memory_bytes = step.footprint.replica_bytes(shards, job.defer_updates) if workers > 1 else None
        return Point(
            workers,
            rate,
            interval,
            batches,
            shares,
            batches / float(sum(parts_s.values())),
            ring.draw,
            memory_bytes=[memory_bytes or step.footprint.single_bytes] * workers,
            paces=slowdown.tolist(),
        )


class _Ring:
    """Tasks are by worker and row. The first worker's all-reduces stand for all."""

    def __init__(
        self, step: WorkerStep, job: Job, problem: ExchangeProblem, exchange: BucketPlan, slowdown: Floats
    ) -> None:
        self._step, self._job = step, job
        alike = len(step.samples_s) == 1
        self._slowdown = slowdown[-1:, None] if alike else slowdown[:, None]
        groups = backward_groups(step.graph, step.weights, exchange)
        self._rows, self._ends = rows, _ = rows_of_steps(problem, exchange, groups, _STEPS)
        names = np.array([row.name for row in rows])
        self._step_of, self._losses = np.maximum(np.cumsum(names == "call") - 1, 0), np.flatnonzero(names == "loss")
        self._op_seconds = np.array([step.samples_s[:, list(row.ops)].sum(axis=1) for row in rows]).T
        loading_s = step.loading_s * ((names == "call") + (job.accumulate - 1) * (names == "loss"))
        self._extra_s = (
            np.array([row.extra_s for row in rows]) * np.where(names == "update", self._slowdown, 1) + loading_s
        )
        on_link, offsets = np.array([row.lane > 0 for row in rows]), np.arange(len(self._slowdown))[:, None] * len(rows)
        pairs = [(earlier, later) for later, row in enumerate(rows) for earlier in row.after]
        for own in (np.flatnonzero(on_link), np.flatnonzero(~on_link)):
            pairs += zip(own[:-1].tolist(), own[1:].tolist(), strict=True)
        earlier, later = ((side + offsets * ~on_link[side]).ravel() for side in np.array(pairs).T)
        self._extra_s[1:, on_link] = 0.0
        self._tasks, self.size = Tasks.of(self._extra_s.ravel(), [(earlier, later, 0.0)]), self._extra_s.size

    def _run(self, generator: np.random.Generator) -> TaskTimes:
        workers, step = len(self._slowdown), self._step
        samples = generator.integers(len(step.samples_s), size=(workers, _STEPS))[:, self._step_of]
        drawn = self._op_seconds[samples, np.arange(len(self._rows))]
        drawn[:, self._losses] = step.further_calls_s(self._job.accumulate, workers * _STEPS, generator).reshape(
            workers, -1
        )
        return run_tasks(self._tasks._replace(amount=(self._extra_s + drawn * self._slowdown).ravel()))

    def period_s(self, generator: np.random.Generator) -> float:
        ends_s = self._run(generator).end_s[self._ends]
        return float(ends_s[-1] - ends_s[_WARM_UP - 1]) / (_STEPS - _WARM_UP)

    def draw(self) -> Picture:
        outcome, workers = self._run(np.random.default_rng(0)), len(self._slowdown)
        rows = [ALL_LINKS if row.lane else f"worker {worker}" for worker in range(workers) for row in self._rows]
        names = [
            "load" if row.name == "call" else "further calls" if row.name == "loss" else row.name for row in self._rows
        ]
        return picture(names * workers, rows, outcome.start_s, outcome.end_s, np.arange(self.size))

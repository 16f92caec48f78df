"""Throughput under parameter servers, from synthetic traces (after Li et al., 2020).

Each simulated worker draws profiled steps at random, and links are shared max-min fairly. The paper starts workers
together and lets them drift apart; we start them at random times, in several short runs, since a file with one step
would never drift. The spread of those runs is the interval.
"""

from dataclasses import replace

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.cluster import Cluster
from opweave.core.picture import Picture
from opweave.planners.parameter_server import MOST_PIECES, pull_order
from opweave.predict import point
from opweave.predict.baselines import mean_value_analysis
from opweave.predict.point import Job, Point, picture, summarised
from opweave.predict.site import Site, with_share_of_network
from opweave.predict.step import WorkerStep
from opweave.predict.visit import GATE, PULL, PUSH, SERVER, WAIT, WORKER, Visit
from opweave.simulator.devices import transfer_tasks
from opweave.simulator.events import TaskTimes, expect_tasks, run_tasks
from opweave.simulator.tasks import NONE, Dispatch, Tasks

_TASKS_FOR_A_POINT = 100_000
_LEAST_RUNS, _MOST_RUNS = 2, 48
_STEPS, _WARM_UP = 16, 6  # A crowded link takes that long to find its rhythm.
_MOST_PICTURED = 64
_PINNED = 0.99  # If even without overlap the busiest resource is this busy, a simulation can add nothing.


class ServingModel:
    def __init__(self, step: WorkerStep, site: Site, job: Job) -> None:
        step.require_weights()
        is_ours = step.is_own_profile and job.window_bytes == np.inf
        self.step, self.site = step, site
        self.job = replace(job, sharing=job.sharing or ("turns" if is_ours else "equal"))
        bytes_per_s = site.cluster.network.bytes_per_s
        self._order = pull_order(job.order, step.graph, step.seconds, step.weights, bytes_per_s)
        self._visits: dict[int, Visit] = {}

    def expect(self, points: int) -> None:
        if self.job.strategy == "async-ps" or len(self.step.samples_s) > 1:
            expect_tasks(points * _TASKS_FOR_A_POINT)

    def predict(self, workers: int) -> Point:
        # A crowd keeps the servers' links busy, so that finer overlap would change little and cost much.
        crowd = workers * self.job.servers
        pieces = MOST_PIECES if crowd <= 16 else 8 if crowd <= 48 else 4 if crowd <= 512 else 2
        if pieces not in self._visits:
            self._visits[pieces] = Visit(self.step, self.job, self.site, self._order, pieces)
        return _Crowd(self, self._visits[pieces], workers).point()


class _Crowd:
    def __init__(self, model: ServingModel, visit: Visit, workers: int) -> None:
        self._step = model.step
        self._job = model.job
        self._visit = visit
        self._workers = workers
        self._asynchronous = model.job.strategy == "async-ps"
        cluster = model.site.for_job(workers, model.job.servers)
        self._slowdown = model.site.slowdowns(model.step, cluster, workers)
        if not self._asynchronous:
            self._slowdown *= model.site.waiting_factor(workers)
        self._cluster = cluster = with_share_of_network(cluster, self._share_of_link(model.site, cluster))
        self._latency_s = cluster.latencies_s[:workers, workers:]
        self._link_s = cluster.seconds_per_byte[:workers, workers:] * visit.bytes_by_server  # By worker and server.
        updates_s = model.step.overheads.update_s_per_byte * visit.bytes_by_server
        self._server_s = np.array([visit.seconds_on(SERVER, server) for server in range(model.job.servers)])
        self._server_s -= 0.0 if self._asynchronous else updates_s * (1 - 1 / workers)
        self._computing_s = self._slowdown * model.step.compute_s * model.job.accumulate + visit.seconds_on(WORKER)
        self._own_s = self._computing_s + model.step.loading_s * model.job.accumulate + 4 * self._latency_s.max(axis=1)
        on_network = cluster.hosts[:workers, None] != cluster.hosts[workers:]
        self._shared_s = (self._link_s * on_network).mean(axis=0) * cluster.contention  # Of a server's link, each way.
        alone_s = self._own_s + 2 * self._link_s.sum(axis=1)
        self._cycle_s = np.maximum(alone_s, workers * self._busiest_s)
        self._overload = (self._busiest_s / alone_s).sum()
        self._steps = np.ceil(_STEPS * np.minimum(self._cycle_s.max() / self._cycle_s, 8) - 1e-9).astype(np.int64)
        self._steps = self._steps if self._asynchronous else np.ones(workers, np.int64)
        self._worker_of = np.repeat(np.arange(workers), self._steps)  # By visit.
        self._firsts = np.cumsum(self._steps) - self._steps

    def _share_of_link(self, site: Site, cluster: Cluster) -> float:
        """A server's link carries less while others also push to it, and less again while it is busy both ways."""
        others, costs = self._workers - 1, site.costs
        link_s = float((cluster.seconds_per_byte[: self._workers, self._workers :] * self._visit.bytes_by_server).max())
        if not (others and link_s):
            return 1.0
        own_s = self._step.compute_s * self._job.accumulate * float(self._slowdown.mean())
        if self._asynchronous:
            both_ways = min(others * link_s / max(own_s, link_s), 1.0)
        elif self._job.sharing == "turns":  # The first workers push while the last still pull.
            both_ways = max(others * link_s - own_s / 3, 0.0) / (self._workers * link_s)
        else:
            both_ways = 0.0
        one_way = (1 + site.share_of_link(costs.fan_in_bandwidth_bytes_per_s)) / 2
        return one_way + both_ways * (site.share_of_link(costs.server_bandwidth_bytes_per_s) - one_way)

    @property
    def _busiest_s(self) -> float:
        return float(max(self._shared_s.max(), self._server_s.max()))

    def _lower(self) -> None:
        visit = self._visit
        workers = self._workers
        servers = self._job.servers
        worker_of = self._worker_of[:, None]
        resource, server = np.array(visit.resources), np.array(visit.servers)
        offsets = np.arange(len(worker_of))[:, None] * len(resource)
        self._amount = np.tile(np.array(visit.amounts, float), (len(worker_of), 1))
        route, sent = np.full(self._amount.shape, NONE), np.flatnonzero((resource == PULL) | (resource == PUSH))
        ends = worker_of + 0 * sent, workers + server[sent] + 0 * worker_of
        senders, receivers = (np.where(resource[sent] == PUSH, *pair).ravel() for pair in (ends, ends[::-1]))
        amount, routes, self._routes = transfer_tasks(self._cluster, senders, receivers, self._amount[:, sent].ravel())
        self._amount[:, sent], route[:, sent] = amount.reshape(-1, len(sent)), routes.reshape(-1, len(sent))
        own = (
            servers
            + worker_of * (1 + 2 * servers)
            + np.where(resource == WORKER, 0, 1 + 2 * server + (resource == PUSH))
        )
        queue = np.where(resource == WAIT, NONE, np.where(resource == SERVER, server, own))
        queue = np.where(resource == GATE, servers + workers * (1 + 2 * servers) + server, queue)
        head_start_s = np.zeros(self._amount.shape)
        if visit.holds:
            self._amount[:, visit.holds], head_start_s[:, visit.holds] = self._shared_s, np.inf
        self._dispatch = Dispatch.by_arrival(head_start_s.ravel())
        earlier, later, crossed = np.array(visit.edges).T
        delay_s = self._latency_s[worker_of, crossed] * (crossed >= 0)
        edges: list[tuple[Ints, Ints, Floats | float]] = [
            ((offsets + earlier).ravel(), (offsets + later).ravel(), delay_s.ravel())
        ]
        if self._asynchronous:
            going_on = offsets[np.flatnonzero(np.diff(self._worker_of) == 0), 0]
            edges.append((going_on + visit.end, going_on + len(resource) + visit.load, 0.0))
        else:  # The first worker's updates stand for all.
            takes, updates = np.array(visit.updates).T
            self._amount[1:, updates] = 0.0
            edges.append(((offsets[1:] + takes).ravel(), np.tile(updates, workers - 1), 0.0))
        self._tasks = Tasks.of(self._amount.ravel(), edges, route.ravel(), queue.ravel())

    def _run(self, generator: np.random.Generator) -> TaskTimes:
        visit = self._visit
        step = self._step
        visits = len(self._worker_of)
        drawn = visit.op_seconds[generator.integers(len(step.samples_s), size=visits)]
        drawn[:, visit.further_calls] = step.further_calls_s(self._job.accumulate, visits, generator)
        amount = self._amount + drawn * self._slowdown[self._worker_of, None]
        amount[:, visit.further_calls] += step.loading_s * (self._job.accumulate - 1)
        if self._asynchronous:
            amount[self._firsts, visit.load] += generator.random(self._workers) * self._cycle_s.min()
        return run_tasks(self._tasks._replace(amount=amount.ravel()), self._routes, self._dispatch)

    def _visits_per_s(self, outcome: TaskTimes) -> float:
        ends_s = outcome.end_s.reshape(self._amount.shape)
        if not self._asynchronous:
            return self._workers / float(ends_s.max())
        # Progress is counted while all are at work, once the fastest has warmed up.
        starts_s = ends_s[self._firsts, self._visit.load] - self._step.loading_s
        clocks = [
            np.append(start, own)
            for start, own in zip(starts_s, np.split(ends_s[:, self._visit.end], self._firsts[1:]), strict=True)
        ]
        stop_s = min(clock[-1] for clock in clocks)
        window_s = [min(max(starts_s.max(), min(clock[_WARM_UP] for clock in clocks)), 0.8 * stop_s), stop_s]
        if self._overload > 2:  # Steps then end in bursts, but the busiest resource works evenly.
            return self._served(outcome, *window_s) / float(window_s[1] - window_s[0])
        done = sum(np.diff(np.interp(window_s, clock, np.arange(len(clock))))[0] for clock in clocks)
        return float(done / (window_s[1] - window_s[0]))

    def _served(self, outcome: TaskTimes, since_s: float, until_s: float) -> float:
        """How many visits' work the busiest link or server did."""
        busy_s, resource = max((self._shared_s, PULL), (self._server_s, SERVER), key=lambda pair: pair[0].max())
        own = (np.array(self._visit.resources) == resource) & (np.array(self._visit.servers) == busy_s.argmax())
        start_s, end_s = (times.reshape(-1, len(own))[:, own] for times in outcome[:2])
        inside_s = np.maximum(np.minimum(end_s, until_s) - np.maximum(start_s, since_s), 0.0)
        amounts = np.array(self._visit.amounts)[own]
        return float((inside_s / np.maximum(end_s - start_s, 1e-300) @ amounts).sum() / amounts.sum())

    def _rates(self) -> list[float]:
        """Visits a second, in each run."""
        workers, generator = self._workers, np.random.default_rng(self._workers)
        if self._asynchronous and self._without_overlap() * self._busiest_s > _PINNED and np.ptp(self._slowdown) == 0:
            return [self._without_overlap(), 1 / self._busiest_s]
        self._lower()
        varies = len(self._step.samples_s) > 1 or (self._asynchronous and workers > 1)
        runs = min(max(_TASKS_FOR_A_POINT // self._amount.size, _LEAST_RUNS), _MOST_RUNS) if varies else 1
        # A synchronous step begins afresh, so a run of them is simulated as several single ones.
        steps = (
            1 if self._asynchronous or not varies else max(min(_TASKS_FOR_A_POINT // (runs * self._amount.size), 8), 1)
        )
        return [steps / sum(1 / self._visits_per_s(self._run(generator)) for _ in range(steps)) for _ in range(runs)]

    def point(self) -> Point:
        workers, calls = self._workers, self._job.accumulate
        most = calls / self._busiest_s if self._busiest_s else np.inf
        # Steps that never vary can lock into a convoy. Real ones drift, and then do no worse than the baseline.
        alike = self._asynchronous and self._job.servers == 1 and np.ptp(self._own_s) == np.ptp(self._link_s) == 0
        least = calls * self._without_overlap() * bool(alike and self._shared_s.max() >= self._link_s.max())
        rate, interval = summarised([calls * rate for rate in self._rates()], most)
        rate, interval = max(rate, least), (interval[0], max(interval[1], least))
        cycle_s, both_ways = workers * calls / rate, 1 if self._asynchronous else 2
        typical = np.mean if self._asynchronous else np.max
        shares = {
            point.COMPUTE: typical(self._computing_s) / cycle_s,
            point.LOADING: self._step.loading_s * calls / cycle_s,
            point.WORKER_LINKS: 2 * typical(self._link_s.sum(axis=1)) / cycle_s,
            point.SERVER_LINK: both_ways * workers * self._shared_s.max() / cycle_s,
            point.SERVER_WORK: workers * self._server_s.max() / cycle_s,
            point.LATENCY: 4 * self._latency_s.max() / cycle_s,
        }
        shares = {name: min(float(share), 1.0) for name, share in shares.items()}
        batches = calls * (1 if self._asynchronous else workers)
        footprint, servers = self._step.footprint, self._job.servers
        return Point(
            workers,
            rate,
            interval,
            batches,
            shares,
            calls * self._without_overlap(),
            self._draw,
            memory_bytes=[footprint.worker_bytes] * workers + [footprint.server_bytes(workers, servers)] * servers,
            paces=self._slowdown.tolist(),
        )

    def _without_overlap(self) -> float:
        link_s, server_s = float(self._shared_s.max()), float(self._server_s.max())
        if self._asynchronous:
            return mean_value_analysis(self._workers, float(self._own_s.mean()), [link_s, server_s, link_s])
        return self._workers / (float(self._own_s.max()) + self._workers * (2 * link_s + server_s))

    def _draw(self) -> Picture:
        self._lower()
        visit, outcome = self._visit, self._run(np.random.default_rng(0))
        titles = {
            GATE: "turns at server {1}",
            WAIT: "worker {0}",
            WORKER: "worker {0}",
            PULL: "server {1} to worker {0}",
            PUSH: "worker {0} to server {1}",
        }
        rows = [
            titles.get(resource, "server {1}").format(worker, server)
            for worker in self._worker_of[self._worker_of < _MOST_PICTURED].tolist()
            for resource, server in zip(visit.resources, visit.servers, strict=True)
        ]
        names = visit.names * (len(rows) // len(visit.names))
        return picture(names, rows, outcome.start_s, outcome.end_s, np.arange(len(rows)))

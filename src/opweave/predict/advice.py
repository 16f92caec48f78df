"""Ranks the ways to train on a cluster by predicted throughput.

A job takes the fastest devices that have room for it, and parameter servers are further devices of the cluster. What
does not fit is tried again with more and more recomputation. Planning a pipeline's schedule or deferred updates takes
seconds, so counts of workers are compared under 1F1B and without deferring. Only the fastest count and the largest,
which has most to gain, get the full planner; a count between them that would gain more is missed.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes
from opweave.planners.names import ADVISED_STRATEGIES, MODEL_PARALLEL, SINGLE
from opweave.planners.pipeline.stages import MemoryLimitError
from opweave.predict.curve import model_of
from opweave.predict.model_parallel import predict_model_parallel
from opweave.predict.options import ASYNCHRONOUS, Option, by_speed, ranked
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import COMPUTE, LOADING, Job, Point, picture
from opweave.predict.serving import ServingModel
from opweave.predict.site import Site, part_of
from opweave.predict.step import WorkerStep
from opweave.predict.uncertainty import with_errors

_MOST_SPREAD = 32  # Devices for one model; planning more takes long, and seldom pays.
_REPLICATED_LENGTHS = (2, 4, 8, 16, 32)
_MICROBATCHES_PER_STAGE, _LEAST_MICROBATCHES_PER_STAGE = 4, 2
_SHARES_KEPT = (0.75, 0.5, 0.35)  # Of the activations.


class Adviser:
    def __init__(
        self, step: WorkerStep, site: Site, global_batch: int | None, strategies: Collection[str] = ADVISED_STRATEGIES
    ) -> None:
        step.require_weights()
        if global_batch and not step.batch_size:
            raise OpweaveError("It has no batch size, which --global-batch needs. Give it with --batch-size.")
        self._step = step
        self._site = site
        self._global_batch = global_batch
        self._strategies = strategies
        self._accumulate = step.workload.file.profile.accumulate
        self.dropped: dict[tuple[str, str], list[int]] = {}  # The counts of workers, by strategy and reason.

    def ranked(self, counts: Sequence[int]) -> list[Option]:
        jobs = [(job, workers) for workers in counts for job in self._jobs(workers) if job.strategy in self._strategies]
        if served := sum(job.strategy == "async-ps" for job, _ in jobs):
            ServingModel(self._step, self._site, Job("async-ps", order="arrival")).expect(served)
        options = self._feasible(self._quick_option, jobs)
        for quick in _fastest_and_largest([option for option in options if option.job.strategy == "pipeline"]):
            job = Job("pipeline", replicas=quick.job.replicas)
            if quick.job.schedule != job.schedule and (
                planned := self._feasible(self._fitting_option, [(job, quick.point.workers)])
            ):
                options = [option for option in options if option is not quick] + planned
        replicated = [option for option in options if option.job.strategy == "all-reduce" and option.is_opweaves]
        for quick in _fastest_and_largest(replicated if self._step.can_defer_updates else []):
            job = Job("all-reduce", defer_updates=True, shard_optimizer=quick.job.shard_optimizer)
            options += self._feasible(self._fitting_option, [(job, quick.point.workers)])
        self._forget_other_pipelines({option.point.workers for option in options if option.job.strategy == "pipeline"})
        return ranked(options)

    def _forget_other_pipelines(self, counts: Collection[int]) -> None:
        """A count that has a pipeline is not dropped, although some of its lengths or schedules are."""
        for key, refused in list(self.dropped.items()):
            if key[0] == "pipeline":
                refused[:] = [count for count in refused if count not in counts]
                if not refused:
                    del self.dropped[key]

    def _feasible(self, predict: Callable[[Job, int], Option], jobs: Sequence[tuple[Job, int]]) -> list[Option]:
        """The others are noted in `dropped`."""
        options = []
        for job, workers in jobs:
            try:
                options.append(predict(job, workers))
            except OpweaveError as error:
                refused = self.dropped.setdefault((job.strategy, str(error)), [])
                if workers not in refused:
                    refused.append(workers)
        return options

    def _quick_option(self, job: Job, workers: int) -> Option:
        if job.strategy == "pipeline":
            with suppress(MemoryLimitError):  # The search may find a schedule that fits.
                return self._option(replace(job, schedule="1f1b"), workers)
        return self._fitting_option(job, workers)

    def _fitting_option(self, job: Job, workers: int) -> Option:
        """With as little recomputation as lets it fit."""
        try:
            return self._option(job, workers)
        except MemoryLimitError:
            quick = replace(job, schedule="1f1b") if job.strategy == "pipeline" else job
            for kept in _SHARES_KEPT if self._step.footprint.activation_bytes else ():
                with suppress(MemoryLimitError):
                    option = self._option(quick, workers, kept)
                    if option.on_accelerators and option.is_opweaves:  # TrainStep recomputes only on CPUs.
                        break
                    return option
            raise

    def _jobs(self, workers: int) -> Iterator[Job]:
        if workers == 1:
            yield Job(SINGLE)
        else:
            yield Job("all-reduce")
            if workers <= _MOST_SPREAD:
                yield Job(MODEL_PARALLEL)
            if not self._step.is_tensorflow:  # tf.distribute has neither sharded optimizers nor pipelines.
                yield Job("all-reduce", shard_optimizer=True)
                lengths = [length for length in _REPLICATED_LENGTHS if length < workers and workers % length == 0]
                if workers <= _MOST_SPREAD:
                    lengths.append(workers)
                yield from (Job("pipeline", replicas=workers // length) for length in lengths)
        spare = min(len(self._site.cluster.devices) - workers, workers)
        if spare > 0:
            for servers in sorted({1, spare}):
                yield from (Job(strategy, servers) for strategy in ("sync-ps", "async-ps"))

    def _batches(self, job: Job, workers: int) -> tuple[Job, WorkerStep]:
        """Calls are of the profiled batch where the global batch allows, and else of the largest smaller one.

        A pipeline's micro-batches are also small enough to give every stage work.
        """
        step, side_by_side = self._step, workers if job.strategy in ("all-reduce", "sync-ps") else job.replicas
        stages = workers // job.replicas if job.strategy == "pipeline" else 0
        if self._global_batch and step.batch_size:
            share, left_over = divmod(self._global_batch, side_by_side)
            if left_over:
                raise OpweaveError(f"The global batch of {self._global_batch:,} does not divide among the workers.")
            least_calls = max(_LEAST_MICROBATCHES_PER_STAGE * stages, 1)
            size = _largest_divisor(share, min(max(share // least_calls, 1), step.batch_size))
            calls, step = share // size, step if size == step.batch_size else step.with_batch(size)
        else:
            calls = max(self._accumulate, _MICROBATCHES_PER_STAGE * stages)
        return replace(job, **{"microbatches" if job.strategy == "pipeline" else "accumulate": calls}), step  # type: ignore[arg-type]

    def _option(self, job: Job, workers: int, kept: float = 1.0) -> Option:
        job, step = self._batches(job, workers)
        step = step.keeping(kept) if kept < 1 else step
        who = "A worker that defers updates" if job.defer_updates else "A worker"
        if job.shard_optimizer:
            who += " with a sharded optimizer"
        chosen = self._choose(workers, _worker_bytes(job, step, workers), (), who)
        if job.strategy.endswith("-ps"):
            chosen += self._choose(job.servers, step.footprint.server_bytes(workers, job.servers), chosen, "A server")
        cluster = part_of(self._site.cluster, chosen)
        site = replace(self._site, cluster=cluster, server_devices=tuple(range(workers, len(chosen))))
        device_map: Mapping[str, int | str] = {}
        if job.strategy == SINGLE:
            point = _alone(step, site, job)
        elif job.strategy == MODEL_PARALLEL:
            point, partitioner, device_map = predict_model_parallel(step, site, job, workers)
            job, device_map = replace(job, schedule=partitioner), self._numbered_as_in_cluster(device_map, chosen)
        elif job.strategy == "pipeline":
            point = _pipelined(step, site, job, workers)
        else:
            point = model_of(step, site, job).predict(workers)
        starts_apart = job.strategy in ("pipeline", MODEL_PARALLEL) and step.footprint.starts_apart(cluster)
        point = with_errors(point, step, site)
        option = Option(job, step, point, cluster.devices, self._changes(job, point), starts_apart, device_map)
        _require_runnable(option)
        return option

    def _numbered_as_in_cluster(
        self, device_map: Mapping[str, int | str], chosen: Sequence[int]
    ) -> dict[str, int | str]:
        """The map counts only the chosen GPUs."""
        devices = self._site.cluster.devices
        gpus = [number for number, device in enumerate(devices) if self._step.runs_on_accelerator(device)]
        numbers = [gpus.index(number) for number in chosen if number in gpus]
        return {name: numbers[label] if isinstance(label, int) else label for name, label in device_map.items()}

    def _choose(self, count: int, need_bytes: float, taken: Sequence[int], who: str) -> list[int]:
        devices = self._site.cluster.devices
        fitting = [
            number for number, device in enumerate(devices) if number not in taken and device.memory_bytes >= need_bytes
        ]
        if len(fitting) < count:
            raise MemoryLimitError(f"{who} needs {format_bytes(need_bytes)} of memory, and too few devices have that.")
        if taken:
            return sorted(fitting, key=lambda number: devices[number].price_per_hour or 0.0)[:count]
        return sorted(sorted(fitting, key=lambda number: self._step.slowdown_on(devices[number]))[:count])

    def _changes(self, job: Job, point: Point) -> tuple[str, ...]:
        changes = []
        if job.strategy == "async-ps" and point.workers > 1:
            changes.append(f"{ASYNCHRONOUS}: gradients are about {point.workers - 1} updates stale")
        if not self._global_batch and point.batches_per_update != self._accumulate:
            changes.append(f"batch size: {point.batches_per_update / self._accumulate:g}x the profile's")
        return tuple(changes)


def _require_runnable(option: Option) -> None:
    job = option.job
    takes_scaler = job.strategy in (SINGLE, "all-reduce") and not job.shard_optimizer
    if option.is_opweaves and option.step.options.grad_scaler and not takes_scaler:
        raise OpweaveError("The profiled step has a grad_scaler, which only plain DataParallel takes.")
    for need_bytes, device in zip(option.point.memory_bytes, option.devices, strict=True):
        if need_bytes > device.memory_bytes:
            raise MemoryLimitError(f"A rank needs {format_bytes(need_bytes)}, which is more than its device has.")


def _worker_bytes(job: Job, step: WorkerStep, workers: int) -> float:
    """0 where it depends on how the model is cut."""
    footprint = step.footprint
    if job.strategy == "all-reduce":
        return footprint.replica_bytes(workers if job.shard_optimizer else 0, job.defer_updates)
    if job.strategy == SINGLE:
        return footprint.single_bytes
    return footprint.worker_bytes if job.strategy.endswith("-ps") else 0


def _fastest_and_largest(options: list[Option]) -> list[Option]:
    if not options:
        return []
    fastest, largest = min(options, key=by_speed), max(options, key=lambda option: option.point.workers)
    return [fastest] if fastest is largest else [fastest, largest]


def _largest_divisor(number: int, most: int) -> int:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return max(divisor for divisor in (*small, *(number // each for each in small)) if divisor <= most)


def _pipelined(step: WorkerStep, site: Site, job: Job, workers: int) -> Point:
    model = PipelineModel(step, site, job, within_memory=True)
    if workers > len(model.layers) * job.replicas:
        raise OpweaveError(f"It has {len(model.layers)} layers, and each stage needs one.")
    try:
        return model.predict(workers)
    except MemoryLimitError:  # The planner's own message is about a limit that the user has not set.
        least = format_bytes(min(device.memory_bytes for device in site.cluster.devices))
        raise MemoryLimitError(f"No cut into stages was found that fits in a device's memory of {least}.") from None


def _alone(step: WorkerStep, site: Site, job: Job) -> Point:
    computing_s = (step.compute_s + step.update_s / job.accumulate) * float(site.slowdowns(step, site.cluster, 1)[0])
    rate, times_s = 1 / (computing_s + step.loading_s), np.cumsum([0.0, step.loading_s, computing_s])
    drawn = picture(["load", "step"], ["worker 0"] * 2, times_s[:2], times_s[1:], np.arange(2))
    shares = {COMPUTE: computing_s * rate, LOADING: step.loading_s * rate}
    return Point(1, rate, (rate, rate), job.accumulate, shares, None, lambda: drawn, [step.footprint.single_bytes])


def default_counts(devices: int) -> list[int]:
    """Every count up to 16; beyond, powers of two and all devices."""
    return sorted(
        {*range(1, min(devices, 16) + 1), *(2**power for power in range(int(math.log2(devices)) + 1)), devices}
    )

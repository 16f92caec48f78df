"""Searches the ways to split a decoder over GPUs, at one global batch.

It tries every tensor-parallel size that divides the key heads, every count of stages that divides the blocks, each
stage of ZeRO, each micro-batch up to 64, and recomputation. Pipelines run 1F1B and shard only the optimizer, as
Megatron's do. A split is simulated unless it does not fit, or its computing alone is far slower than the best so far.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, product

from opweave.core.cluster import Device
from opweave.core.decoder import Decoder, Sharding, Training
from opweave.core.units import format_bytes
from opweave.planners.names import SINGLE
from opweave.predict.decoder.gpus import RankGrid
from opweave.predict.decoder.model import USUAL_SCHEDULE, DecoderModel
from opweave.predict.options import simpler_first
from opweave.predict.point import Job, Point
from opweave.predict.site import Site

HEADROOM = 0.1  # Of a GPU's memory: for the framework, its kernels' scratch space and the allocator's gaps.
_LARGEST_MICROBATCH, _LARGEST_GROUP = 64, 64
_MOST_COUNTS = 4
_HOPELESS = 1.5  # Of the best step time.


@dataclass(frozen=True)
class Split:
    training: Training
    job: Job
    stages: int
    replicas: int
    point: Point
    devices: tuple[Device, ...]

    @property
    def samples_per_s(self) -> float:
        return self.point.steps_per_s * self.training.batch_size

    @property
    def step_s(self) -> float:
        return self.point.batches_per_update / self.point.steps_per_s

    @property
    def complexity(self) -> tuple[int, ...]:
        """First how many techniques it needs, and then how much of each."""
        training = self.training
        uses = self.stages - 1, training.tensor_parallel - 1, int(training.sharding), int(training.recompute)
        return sum(map(bool, uses)), *uses, self.point.workers


@dataclass(frozen=True)
class Choices:
    """What the user has left open. None tries all."""

    strategies: Collection[str] = ("all-reduce", "pipeline")
    tensor_parallel: int | None = None
    batch_size: int | None = None


class SplitSearch:
    def __init__(self, decoder: Decoder, least: Training, site: Site, global_batch: int, choices: Choices) -> None:
        """Every split shards and recomputes at least as `least` does."""
        self._decoder, self._least, self._site = decoder, least, site
        self._global_batch, self._choices = global_batch, choices
        self.dropped: dict[tuple[str, str], list[int]] = {}  # The counts of workers, by strategy and reason.

    def ranked(self, counts: Sequence[int]) -> list[Split]:
        """Without `counts`, on all GPUs; or on fewer, where those divide the work so much better that they win."""
        splits = [split for count in counts for split in self._splits_on(count)] if counts else self._on_most_gpus()
        return simpler_first(splits, lambda split: split.samples_per_s, lambda split: split.complexity)

    def _on_most_gpus(self) -> list[Split]:
        devices = len(self._site.cluster.devices)
        usable = (count for count in range(devices, 0, -1) if any(self._ways_on(count)))
        splits: list[Split] = []
        for count in list(islice(usable, _MOST_COUNTS)) or [devices]:
            best_s = min((split.step_s for split in splits), default=math.inf)
            if 2 * count < devices and splits:
                break
            own = self._splits_on(count, best_s / _HOPELESS)
            splits += own if any(split.step_s < best_s for split in own) else []
        return splits

    def _ways_on(self, workers: int) -> Iterator[tuple[Training, Job, int, int]]:
        """With the stages and the replicas."""
        for group, stages, replicas in self._grids(workers):
            for training, job in self._candidates(group, stages, replicas):
                yield training, job, stages, replicas

    def _splits_on(self, workers: int, best_s: float = math.inf) -> list[Split]:
        cluster = self._site.for_job(workers)
        grid_of = cache(lambda stages, replicas: RankGrid(cluster, stages, replicas))
        models = [
            DecoderModel(self._decoder, training, job, self._site, workers, grid_of(stages, replicas))
            for training, job, stages, replicas in self._ways_on(workers)
        ]
        if not models:
            return self._drop(workers, f"None divides the heads, the blocks and the batch of {self._global_batch:,}.")
        room_bytes, splits = (1 - HEADROOM) * models[0].grid.memory_bytes, list[Split]()
        for model in sorted(models, key=lambda model: model.least_step_s):
            if model.least_step_s > _HOPELESS * best_s:
                return splits
            if max(model.memory_bytes) <= room_bytes:
                grid, point = model.grid, model.predict()
                splits.append(Split(model.training, model.job, grid.stages, grid.replicas, point, cluster.devices))
                best_s = min(best_s, splits[-1].step_s)
        if splits:
            return splits
        least = format_bytes(min(max(model.memory_bytes) for model in models))
        return self._drop(
            workers, f"The leanest needs {least} on a GPU, and {format_bytes(room_bytes)} is free for it."
        )

    def _drop(self, workers: int, reason: str) -> list[Split]:
        self.dropped.setdefault(("every split", reason), []).append(workers)
        return []

    def _candidates(self, group: int, stages: int, replicas: int) -> Iterator[tuple[Training, Job]]:
        least, fixed_size, share = self._least, self._choices.batch_size, self._global_batch // replicas
        sizes = [fixed_size] if fixed_size else range(1, _LARGEST_MICROBATCH + 1)
        most = Sharding.OPTIMIZER if stages > 1 else Sharding.WEIGHTS
        shardings = [stage for stage in Sharding if least.sharding < stage <= most and replicas > 1]
        for size, sharding, recompute in product(sizes, [least.sharding, *shardings], {least.recompute, True}):
            if share % size:
                continue
            job = Job("all-reduce", accumulate=share // size)
            if stages > 1:
                job = Job("pipeline", microbatches=share // size, schedule=USUAL_SCHEDULE, replicas=replicas)
            yield replace(least, batch_size=size, tensor_parallel=group, sharding=sharding, recompute=recompute), job

    def _grids(self, workers: int) -> Iterator[tuple[int, int, int]]:
        """The tensor-parallel size, the stages and the replicas."""
        decoder, choices = self._decoder, self._choices
        groups = [size for size in range(1, _LARGEST_GROUP + 1) if decoder.key_heads % size == 0]
        lengths = [count for count in range(1, decoder.blocks + 1) if decoder.blocks % count == 0]
        for group, stages in product([choices.tensor_parallel] if choices.tensor_parallel else groups, lengths):
            replicas, spare = divmod(workers, group * stages)
            names = {"pipeline"} if stages > 1 else {"all-reduce", SINGLE} if workers == 1 else {"all-reduce"}
            is_allowed = not names.isdisjoint(choices.strategies)
            if is_allowed and not spare and self._global_batch % replicas == 0:
                yield group, stages, replicas

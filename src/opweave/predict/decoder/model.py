"""Throughput and memory of one way to train a decoder: tensor parallelism, within a pipeline, within replicas."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_costs

from opweave.core.arrays import Floats
from opweave.core.decoder import Decoder, Sharding, Training
from opweave.core.errors import OpweaveError
from opweave.core.schedule import Allocation, Schedule
from opweave.formats.gpu_costs import GpuCosts
from opweave.planners.pipeline.auto import NAMED
from opweave.planners.pipeline.planner import check_size, plan_and_evaluate
from opweave.planners.pipeline.stages import MemoryLimitError
from opweave.planners.replica_plan import FORWARD, UPDATE
from opweave.predict import point
from opweave.predict.decoder.gpus import RankGrid, RankGroup
from opweave.predict.decoder.layers import WHOLE_BACKWARD, DecoderLayers
from opweave.predict.decoder.operators import EMBEDDING, layer_names
from opweave.predict.decoder.step_tasks import (
    BLOCKED,
    HALF_REDUCE,
    INPUT_GRAD,
    SEND,
    TIED,
    WEIGHT_GRAD,
    StepTasks,
    Work,
)
from opweave.predict.decoder.times import DecoderTimes
from opweave.predict.decoder.trust import error_of
from opweave.predict.layers import layers_by_device
from opweave.predict.point import Job, Point
from opweave.predict.site import Site
from opweave.predict.uncertainty import interval_around

USUAL_SCHEDULE = "1f1b"
_PASSES = (FORWARD, INPUT_GRAD, WEIGHT_GRAD)
_ONCE_A_STEP = (HALF_REDUCE, BLOCKED, TIED, UPDATE)
_ROUNDS = 4  # Of as many micro-batches as there are stages. The second is steady, and stands for all further ones.


class _Plan(NamedTuple):
    allocation: Allocation
    peak_bytes: list[int]  # By stage: its state and saved activations.
    schedule: Callable[[], Schedule]  # Made only for a model that is simulated.


def grid_for(site: Site, workers: int, training: Training, job: Job) -> RankGrid:
    group = training.tensor_parallel
    if job.strategy not in ("all-reduce", "pipeline"):
        raise OpweaveError(f"A config is predicted under all-reduce or pipeline, and not under {job.strategy}.")
    if workers % (group * job.replicas):
        replicas = f" in each of {job.replicas} replicas" if job.replicas > 1 else ""
        raise OpweaveError(f"{workers} workers do not divide into tensor-parallel groups of {group}{replicas}.")
    replicas_count = job.replicas if job.strategy == "pipeline" else workers // group
    return RankGrid(site.for_job(workers), workers // group // replicas_count, replicas_count)


class DecoderModel:
    def __init__(
        self, decoder: Decoder, training: Training, job: Job, site: Site, workers: int, grid: RankGrid | None = None
    ) -> None:
        """The site's devices have their data sheets. A search passes the `grid` that several models share."""
        self.training, self.job, self._site, self._costs = training, job, site, site.costs.gpu or GpuCosts()
        self.grid = grid = grid or grid_for(site, workers, training, job)
        self.layers = DecoderLayers(decoder, training, grid)
        self._microbatches = job.microbatches if job.strategy == "pipeline" else 1
        self.batches = self._microbatches * job.accumulate * grid.replicas  # In an update.
        self._calls, self._schedule_name = job.accumulate, job.schedule
        if grid.stages == 1:  # Calls and micro-batches are then the same thing.
            self._microbatches *= job.accumulate
            self._calls, self._schedule_name = 1, USUAL_SCHEDULE
        self._simulated = self._microbatches
        if self._schedule_name == USUAL_SCHEDULE:
            self._simulated = min(self._microbatches, _ROUNDS * grid.stages)
        if grid.stages > decoder.blocks:
            raise OpweaveError(f"It has {decoder.blocks} blocks, too few for {grid.stages} stages.")
        check_size(grid.stages, grid.stages, self._simulated)
        self._problem = self.layers.problem(self._costs, self._schedule_name, self._simulated)

    def step_s(self, costs: GpuCosts) -> float:
        """From one update to the next."""
        return self._step_s(self._works_s(self.layers.times(costs)))

    @cached_property
    def memory_bytes(self) -> list[float]:
        """By stage."""
        kinds = layers_by_device(self.layers.kinds, self._plan.allocation, self.grid.stages)
        return [size + self.layers.passing_bytes(own) for size, own in zip(self._plan.peak_bytes, kinds, strict=True)]

    @property
    def least_step_s(self) -> float:
        """A guide that needs no simulation: the mean stage's computing, with the bubble of 1F1B."""
        each_s = sum(layer.forward_s + layer.input_grad_s + layer.weight_grad_s for layer in self._problem.layers)
        return each_s * (self._microbatches + self.grid.stages - 1) * self._calls / self.grid.stages

    def predict(self) -> Point:
        grid, times = self.grid, self.layers.times(self._costs)
        works_s = self._works_s(times)
        step_s = self._step_s(works_s)
        shares = self._shares(step_s)
        rate, ranks_each = self.batches / step_s, grid.workers // grid.stages
        names = layers_by_device(layer_names(self.layers.decoder), self._plan.allocation, grid.stages)
        return Point(
            grid.workers,
            rate,
            interval_around(rate, error_of(self._site, grid.hosts, shares[point.WORKER_LINKS])),
            self.batches,
            shares,
            None,
            lambda: self._tasks.picture_of(self._tasks.run(works_s)),
            memory_bytes=np.repeat(self.memory_bytes, ranks_each).tolist(),
            layers=[own for own in names for _ in range(ranks_each)],
            fits=max(self.memory_bytes) <= grid.memory_bytes,
        )

    @cached_property
    def _plan(self) -> _Plan:
        name, problem = self._schedule_name, self._problem
        if name in WHOLE_BACKWARD:
            stages, sequence = NAMED[name](problem, self.layers.even_cuts)
            return _Plan(stages.allocation, stages.peak_bytes(sequence), lambda: stages.schedule(sequence, name))
        try:
            evaluation = plan_and_evaluate(self.layers.within_memory(problem), name)
        except MemoryLimitError:
            evaluation = plan_and_evaluate(problem, name)
        return _Plan(evaluation.schedule.allocation, evaluation.peak_bytes, lambda: evaluation.schedule)

    @cached_property
    def _tasks(self) -> StepTasks:
        layers = self.layers
        return StepTasks(self._plan.schedule(), layers.kinds, self.grid, self.training.sharding, layers.decoder.is_tied)

    def _works_s(self, times: DecoderTimes) -> Floats:
        return np.array([self._work_s(work, times) for work in self._tasks.works])

    def _work_s(self, work: Work, times: DecoderTimes) -> float:
        what, subject = work
        training, layers = self.training, self.layers
        if isinstance(subject, RankGroup):
            if what == SEND:  # Each rank of a tensor-parallel group sends its share.
                return times.hop(subject).transfer_s(layers.hidden_bytes / training.tensor_parallel)
            return times.ring(subject).transfer_s(layers.parameters[EMBEDDING] * training.element_bytes)
        if what in _PASSES:
            return times.passes_s[subject][_PASSES.index(what)]
        parameters = layers.parameters[subject]
        if what == UPDATE:
            return times.update_s(parameters / (self.grid.replicas if training.sharding else 1))
        half_s = times.ring(self.grid.replica_group).transfer_s(parameters * training.element_bytes) / 2
        return half_s * min(times.costs.blocking, 1) if what == BLOCKED else half_s

    def _step_s(self, works_s: Floats) -> float:
        call_s = self._call_s(works_s)
        if self._calls == 1:
            return call_s
        spared = _ONCE_A_STEP if self.training.sharding < Sharding.GRADIENTS else (TIED, UPDATE)
        return call_s + (self._calls - 1) * self._call_s(
            works_s * [work.what not in spared for work in self._tasks.works]
        )

    def _call_s(self, works_s: Floats) -> float:
        end_s, stages = self._tasks.run(works_s).end_s, self.grid.stages
        if self._simulated == self._microbatches:
            return float(end_s.max())
        before, after = (self._tasks.end_of_microbatch(rounds * stages) for rounds in (1, 2))
        return float(end_s.max() + (self._microbatches - self._simulated) * (end_s[after] - end_s[before]) / stages)

    def _shares(self, step_s: float) -> dict[str, float]:
        """By what would be saved if launches were free, then communication, then the pipeline's bubble."""
        instant = replace_costs(self._costs, launch_s=0.0)
        unlimited = {"inside_share": math.inf, "network_share": math.inf, "inside_latency_s": 0, "network_latency_s": 0}
        free = replace_costs(instant, **unlimited)
        launched_s, alone_s = self.step_s(instant), self.step_s(free)
        times = self.layers.times(free)
        passes_s = sum(sum(times.passes_s[kind]) for kind in self.layers.kinds) * self._microbatches * self._calls
        computing_s = min(passes_s / self.grid.stages, alone_s) if self.grid.stages > 1 else alone_s
        parts_s = {
            point.COMPUTE: computing_s,
            point.LAUNCHING: step_s - launched_s,
            point.WORKER_LINKS: launched_s - alone_s,
            point.BUBBLE: alone_s - computing_s,
        }
        return {name: max(part_s, 0.0) / step_s for name, part_s in parts_s.items()}

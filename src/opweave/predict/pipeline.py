"""Throughput of a pipeline, under the schedule that `Pipeline` would plan. Each micro-batch is the profiled batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Link
from opweave.core.picture import Picture
from opweave.core.schedule import Allocation
from opweave.core.units import format_bytes
from opweave.planners.pipeline.planner import plan_and_evaluate
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.planners.pipeline.stages import MemoryLimitError
from opweave.predict import point
from opweave.predict.layers import layers_by_device, layers_of
from opweave.predict.point import Job, Point, summarised
from opweave.predict.reduction import reduction_among
from opweave.predict.site import Site, slowest_link, with_share_of_network
from opweave.predict.step import WorkerStep

_RUNS = 64
_MESSAGES_PER_ACTION = 4 / 3  # A stage's three actions receive two, and send two.


class PipelineModel:
    def __init__(self, step: WorkerStep, site: Site, job: Job, within_memory: bool = False) -> None:
        self._step = step
        self._site = site
        self._job = job
        self._within_memory = within_memory
        footprint = step.footprint
        bucket_bytes = footprint.gradient_bytes if job.replicas > 1 else 0.0
        self._copies = footprint.copies + bucket_bytes / (footprint.listed_bytes or 1)
        self.layers, self.notes = layers_of(step.workload, self._copies)
        if len(self.layers) > 1 and not any(layer.output_bytes for layer in self.layers[:-1]):
            self.notes.append(
                "The file has no sizes of what passes between layers, so sending it costs only the latency. "
                "Give output_bytes, or use a profile from TrainStep.save_profile."
            )

    def predict(self, workers: int, allocation: Allocation | None = None) -> Point:
        """Each of the job's replicas is a pipeline of consecutive devices, and a stage is as slow as its slowest copy.

        After its last action, a device all-reduces its gradients with its like in the other replicas.
        """
        step, job, site = self._step, self._job, self._site
        cluster, length = site.for_job(workers), workers // job.replicas
        slowdowns, problem = self._slowdowns(workers), self.problem(workers)
        evaluation = plan_and_evaluate(problem, job.schedule, allocation)
        own_layers = layers_by_device(problem.layers, evaluation.schedule.allocation, length)
        held = np.array([sum(layer.resident_bytes for layer in own) for own in own_layers], float)
        held = held / held.sum() if held.any() else np.full(length, 1 / length)

        batches = job.microbatches * job.accumulate
        update_s = step.update_s * float((slowdowns * held).max())
        wire, host = reduction_among(range(0, workers, length), cluster, site, step)
        # A device with a shorter span reduces while the others still compute.
        reducing_s = max(
            wire.transfer_s(size_bytes) + host.transfer_s(size_bytes) - (evaluation.span_s - span_s)
            for size_bytes, span_s in zip((held * step.weight_bytes).tolist(), evaluation.spans_s, strict=True)
        )
        totals_s = step.samples_s.sum(axis=1)
        paces = np.random.default_rng(workers).choice(totals_s / totals_s.mean(), (_RUNS, 4)).mean(axis=1)
        # Our own ranks begin each call together, so that its steps cannot overlap.
        call_s = evaluation.makespan_s if step.is_own_profile else evaluation.step_s
        borders = evaluation.schedule.allocation.first_layers[1:]
        sizes_bytes = [problem.layers[first - 1].output_bytes for first in borders]
        call_s += self._lost_s(sizes_bytes, problem.link, float(np.mean(evaluation.busy_s)))
        own_s = call_s * job.accumulate + reducing_s + update_s
        _, (low, high) = summarised(job.replicas * batches / (own_s * paces + step.loading_s * batches))
        period_s = own_s + step.loading_s * batches
        rate, busy_s = job.replicas * batches / period_s, float(np.mean(evaluation.busy_s)) * job.accumulate
        idle = max(own_s - reducing_s - update_s - busy_s, 0.0) / period_s
        waits_for_links = 2 * max(map(problem.link.transfer_s, sizes_bytes), default=0.0) > (
            evaluation.step_s / job.microbatches / 2
        )
        shares = {
            point.COMPUTE: (busy_s + update_s) / period_s,
            point.LOADING: step.loading_s * batches / period_s,
            point.WORKER_LINKS if waits_for_links else point.BUBBLE: idle,
        }
        if reducing_s:
            shares[point.WORKER_LINKS] = shares.get(point.WORKER_LINKS, 0.0) + reducing_s / period_s
        drawn = Picture(evaluation.graph, evaluation.timeline, [f"device {number}" for number in range(length)])
        memory_bytes = np.array(evaluation.peak_bytes) + self._unplanned_bytes(problem)
        return Point(
            workers,
            rate,
            (min(low, rate), max(high, rate)),
            batches * job.replicas,
            shares,
            None,
            lambda: drawn,
            memory_bytes=step.footprint.with_start(memory_bytes.tolist() * job.replicas, cluster),
            layers=[[layer.name for layer in own] for own in own_layers] * job.replicas,
            schedule=evaluation.schedule,
        )

    def _unplanned_bytes(self, problem: PipelineProblem) -> float:
        return problem.unplanned_bytes + self._step.footprint.update_bytes

    def _slowdowns(self, workers: int) -> Floats:
        """By stage."""
        site, replicas = self._site, self._job.replicas
        each = site.slowdowns(self._step, site.for_job(workers), workers)
        return np.asarray(each.reshape(replicas, -1).max(axis=0) * site.waiting_factor(replicas))

    def problem(self, workers: int) -> PipelineProblem:
        """`opweave pipeline` plans this too, so it exports the schedule that was rated."""
        step, cluster, slowdowns = self._step, self._site.for_job(workers), self._slowdowns(workers)
        length = len(slowdowns)
        listed_s = sum(layer.forward_s + layer.input_grad_s + layer.weight_grad_s for layer in self.layers)
        repeated_s = (1 - step.kept) * sum(layer.forward_s for layer in self.layers)
        factor = float(slowdowns.min()) * step.compute_s / (listed_s + repeated_s)
        overheads = self._site.overheads_of(step)
        adding_s = overheads.pack_s_per_byte / (self._copies or 1)  # A gradient to the earlier ones.
        layers = tuple(
            replace(
                layer,
                forward_s=layer.forward_s * factor,
                input_grad_s=(layer.input_grad_s + (1 - step.kept) * layer.forward_s) * factor,
                weight_grad_s=layer.weight_grad_s * factor + adding_s * layer.resident_bytes,
                output_bytes=round(layer.output_bytes * step.scale),
                saved_bytes=round(layer.saved_bytes * step.scale * step.kept),
                saved_for_weight_bytes=round(layer.saved_for_weight_bytes * step.scale * step.kept),
            )
            for layer in self.layers
        )
        both_ways = with_share_of_network(
            cluster, self._site.share_of_link(self._site.costs.pair_bandwidth_bytes_per_s)
        )
        messages = _MESSAGES_PER_ACTION if length > 1 else 0
        problem = PipelineProblem(
            layers,
            length,
            self._job.microbatches,
            self._received(slowest_link(both_ways, range(length))),
            action_s=self._site.action_s + 2 * overheads.piece_s + messages * overheads.message_s,
            speeds=tuple((slowdowns.min() / slowdowns).tolist()) if np.ptp(slowdowns) else (),
        )
        if not self._within_memory:
            return problem
        least_bytes = min(device.memory_bytes for device in cluster.devices)
        if (reserved_bytes := self._unplanned_bytes(problem)) >= least_bytes:
            raise MemoryLimitError(
                f"A stage needs {format_bytes(reserved_bytes)} for messages and temporaries alone, and a device has "
                f"{format_bytes(least_bytes)}."
            )
        return replace(problem, memory_limit_bytes=least_bytes - reserved_bytes)

    def _lost_s(self, sizes_bytes: Sequence[int], link: Link, busy_s: float) -> float:
        """The computing time that an average device loses to a call's messages, which have those sizes at the cuts."""
        if self._site.costs.lost_s_per_byte is None:  # Then it is a part of each transfer.
            return 0.0
        sent_bytes = 2 * sum(sizes_bytes) * self._job.microbatches / (len(sizes_bytes) + 1)
        return sent_bytes / self._site.disturbance(busy_s, 2 * sent_bytes / link.bytes_per_s).bytes_per_s

    def _received(self, wire: Link) -> Link:
        """With what a message takes of the receiver's own time."""
        receiving = self._site.receiving
        per_byte = 1 / wire.bytes_per_s + 1 / receiving.bytes_per_s
        return Link(1 / per_byte if per_byte else math.inf, wire.latency_s + receiving.latency_s)

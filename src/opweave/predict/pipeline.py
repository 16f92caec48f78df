"""Throughput of a pipeline, under the schedule that `Pipeline` would plan. Each micro-batch is the profiled batch."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from opweave.core.cluster import Link
from opweave.core.picture import Picture
from opweave.core.schedule import Allocation
from opweave.planners.pipeline.planner import Evaluation, plan_and_evaluate
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.predict import point
from opweave.predict.all_reduce import round_the_ring
from opweave.predict.layers import layers_of
from opweave.predict.point import Job, Point, summarised
from opweave.predict.site import Site, slowest_link
from opweave.predict.step import WorkerStep

_RUNS = 64


class PipelineModel:
    def __init__(self, step: WorkerStep, site: Site, job: Job, within_memory: bool = False) -> None:
        self._step = step
        self._site = site
        self._job = job
        self._within_memory = within_memory
        copies = 2 + step.optimizer_bytes / (step.weight_bytes or 1)
        self.layers, self.notes = layers_of(step.workload, copies)
        if len(self.layers) > 1 and not any(layer.output_bytes for layer in self.layers[:-1]):
            self.notes.append(
                "The file has no sizes of what passes between layers, so sending it costs only the latency. "
                "Give output_bytes, or use a profile from TrainStep.save_profile."
            )

    def predict(self, workers: int, allocation: Allocation | None = None, replicas: int = 1) -> Point:
        """Stages wait for each other, so all go at the slowest device's pace.

        Each of `replicas` is a pipeline of `workers` devices. After its last action, a device all-reduces its
        gradients with its like in the others.
        """
        step = self._step
        job = self._job
        cluster = self._site.for_job(workers * replicas)
        slowdown = max(map(step.slowdown_on, cluster.devices))
        factor = (
            slowdown
            * step.compute_s
            / sum(item.forward_s + item.input_grad_s + item.weight_grad_s for item in self.layers)
        )
        layers = tuple(
            replace(
                layer,
                **{key: getattr(layer, key) * factor for key in ("forward_s", "input_grad_s", "weight_grad_s")},
                **{
                    key: round(getattr(layer, key) * step.scale)
                    for key in ("output_bytes", "saved_bytes", "saved_for_weight_bytes")
                },
            )
            for layer in self.layers
        )
        link = self._received(slowest_link(cluster, range(workers)))
        limit_bytes = min(device.memory_bytes for device in cluster.devices) if self._within_memory else math.inf
        action_s = self._site.action_s + 2 * step.overheads.piece_s
        problem = PipelineProblem(layers, workers, job.microbatches, link, limit_bytes, action_s)
        evaluation = plan_and_evaluate(problem, job.schedule, allocation)

        batches = job.microbatches * job.accumulate
        held = self._shares_of_weights(evaluation, workers)
        update_s = step.update_s * slowdown * max(held)
        ring = round_the_ring(
            self._received(slowest_link(cluster, [*range(0, workers * replicas, workers), 0])), replicas
        )
        # A device with a shorter span reduces while the others still compute.
        reducing_s = max(
            ring.transfer_s(round(share * step.weight_bytes)) - (evaluation.span_s - span_s)
            for share, span_s in zip(held, evaluation.spans_s, strict=True)
        )
        totals_s = step.samples_s.sum(axis=1)
        paces = np.random.default_rng(workers).choice(totals_s / totals_s.mean(), (_RUNS, 4)).mean(axis=1)
        own_s = evaluation.step_s * job.accumulate + reducing_s + update_s
        _, (low, high) = summarised(replicas * batches / (own_s * paces + step.loading_s * batches))
        period_s = own_s + step.loading_s * batches
        rate, busy_s = replicas * batches / period_s, float(np.mean(evaluation.busy_s)) * job.accumulate
        idle = max(own_s - reducing_s - update_s - busy_s, 0.0) / period_s
        borders = evaluation.schedule.allocation.first_layers[1:]
        sending_s = max((link.transfer_s(layers[first - 1].output_bytes) for first in borders), default=0.0)
        waits_for_links = 2 * sending_s > evaluation.step_s / job.microbatches / 2
        shares = {
            point.COMPUTE: (busy_s + update_s) / period_s,
            point.LOADING: step.loading_s * batches / period_s,
            point.WORKER_LINKS if waits_for_links else point.BUBBLE: idle,
        }
        if reducing_s:
            shares[point.WORKER_LINKS] = shares.get(point.WORKER_LINKS, 0.0) + reducing_s / period_s
        names = [f"device {number}" for number in range(workers)]
        drawn = Picture(evaluation.graph, evaluation.timeline, names)
        interval = min(low, rate), max(high, rate)
        peak_bytes = max(evaluation.peak_bytes)
        return Point(workers * replicas, rate, interval, batches * replicas, shares, None, lambda: drawn, peak_bytes)

    def _received(self, wire: Link) -> Link:
        """With what a message takes of the receiver's own time."""
        receiving = self._site.receiving
        per_byte = 1 / wire.bytes_per_s + 1 / receiving.bytes_per_s
        return Link(1 / per_byte if per_byte else math.inf, wire.latency_s + receiving.latency_s)

    def _shares_of_weights(self, evaluation: Evaluation, workers: int) -> list[float]:
        """By device."""
        allocation, held = evaluation.schedule.allocation, [0] * workers
        for device, (low, high) in zip(
            allocation.devices, pairwise((*allocation.first_layers, len(self.layers))), strict=True
        ):
            held[device] += sum(layer.resident_bytes for layer in self.layers[low:high])
        total = sum(held)
        return [own / total if total else 1 / workers for own in held]

"""A scaling curve: its points, its baselines, and where more workers stop paying."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from opweave.core.decoder import Training
from opweave.core.errors import OpweaveError
from opweave.formats.records import Source
from opweave.predict.all_reduce import AllReduceModel
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import Job, Point
from opweave.predict.serving import ServingModel
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep
from opweave.predict.uncertainty import with_errors

WORTH_ADDING = 0.25  # Of what one worker does alone.
_MOST_SIMULATED = 24
_ALWAYS_SIMULATED = 16
_GROWTH = 1.25
_SHARING_NOTES: dict[str | None, str] = {
    "turns": "Workers take turns to pull, as under ParameterServer. --sharing equal is for other systems.",
    "equal": "Workers share a server's link equally. ParameterServer has them take turns: see --sharing turns.",
}

Model = ServingModel | AllReduceModel | PipelineModel


@dataclass(frozen=True)
class Curve:
    source: Source
    batch_size: int | None
    job: Job
    points: list[Point]
    one: Point  # With one worker.
    alone_steps_per_s: float  # Of one process, with no communication.
    notes: list[str]
    training: Training | None = None  # Of a config.

    @property
    def stops_paying_at(self) -> int | None:
        """The first count beyond which no further worker is worth adding; None if the curve still rises at its end."""
        least = WORTH_ADDING * self.one.steps_per_s
        for position, point in enumerate(self.points[:-1]):
            later = self.points[position + 1 :]
            if all(other.steps_per_s - point.steps_per_s < least * (other.workers - point.workers) for other in later):
                return point.workers
        return None


def model_of(step: WorkerStep, site: Site, job: Job) -> Model:
    models = {"all-reduce": AllReduceModel, "pipeline": PipelineModel}
    return models.get(job.strategy, ServingModel)(step, site, job)  # type: ignore[no-any-return]


def predict_curve(step: WorkerStep, site: Site, job: Job, counts: Sequence[int]) -> Curve:
    model, notes = model_of(step, site, job), list(step.notes)
    if isinstance(model, PipelineModel):
        notes += model.notes
        counts = _pipeline_counts(len(model.layers), job.replicas, counts, notes)
    if isinstance(model, ServingModel):
        model.expect(len(_simulated(counts)))
        notes.append(_SHARING_NOTES[model.job.sharing])
    points = points_at(counts, lambda count: _judged(model.predict(count), step, site, job))
    slowdown = float(site.slowdowns(step, site.for_job(1), 1)[0])
    one = points[0] if counts[0] == 1 else model_of(step, site, replace(job, replicas=1)).predict(1)
    calls = job.accumulate * (job.microbatches if isinstance(model, PipelineModel) else 1)
    alone_s = (step.compute_s + step.update_s / calls) * slowdown + step.loading_s
    return Curve(step.workload.file.source, step.batch_size, job, points, one, 1 / alone_s, notes)


def points_at(counts: Sequence[int], predict: Callable[[int], Point]) -> list[Point]:
    """`counts` rise. Of a long list, only some are simulated."""
    points = {count: predict(count) for count in _simulated(counts)}
    for low, high in pairwise(list(points)):
        points |= {count: _between(points[low], points[high], count) for count in counts if low < count < high}
    return [points[count] for count in counts]


def _simulated(counts: Sequence[int]) -> list[int]:
    chosen = [counts[0]]
    for count in counts[1:]:
        few = len(counts) <= _MOST_SIMULATED or count <= _ALWAYS_SIMULATED
        if few or count >= _GROWTH * chosen[-1] or count == counts[-1]:
            chosen.append(count)
    return chosen


def _pipeline_counts(layers: int, replicas: int, counts: Sequence[int], notes: list[str]) -> list[int]:
    whole = [count for count in counts if count % replicas == 0]
    if not whole:
        raise OpweaveError(f"--workers counts the ranks of all {replicas} replicas, so give multiples of {replicas}.")
    if len(whole) < len(counts):
        notes.append(f"Counts that do not divide into {replicas} replicas are left out.")
    most = layers * replicas
    if whole[0] > most:
        raise OpweaveError(f"It has {layers} layers, and each worker of a pipeline needs one. Use at most {most}.")
    if whole[-1] > most:
        notes.append(f"A pipeline of {layers} layers has no use for more than {layers} workers.")
    return [count for count in whole if count <= most]


def _judged(point: Point, step: WorkerStep, site: Site, job: Job) -> Point:
    """With its whole interval, and whether it fits."""
    devices = site.for_job(point.workers, len(point.memory_bytes) - point.workers).devices
    needs_bytes = point.memory_bytes
    if job.strategy == "pipeline":
        needs_bytes = [max(need_bytes, step.footprint.start_bytes) for need_bytes in needs_bytes]
    fits = all(need_bytes <= device.memory_bytes for need_bytes, device in zip(needs_bytes, devices, strict=True))
    return replace(with_errors(point, step, site), memory_bytes=needs_bytes, fits=fits)


def _between(low: Point, high: Point, workers: int) -> Point:
    def blend(one: float, other: float) -> float:
        return one + (other - one) * (workers - low.workers) / (high.workers - low.workers)

    queueing = low.queueing_steps_per_s, high.queueing_steps_per_s
    return replace(
        low,
        workers=workers,
        steps_per_s=blend(low.steps_per_s, high.steps_per_s),
        interval=(blend(low.interval[0], high.interval[0]), blend(low.interval[1], high.interval[1])),
        batches_per_update=round(blend(low.batches_per_update, high.batches_per_update)),
        shares={name: blend(share, high.shares.get(name, share)) for name, share in low.shares.items()},
        queueing_steps_per_s=None if queueing[0] is None or queueing[1] is None else blend(queueing[0], queueing[1]),
        draw=None,
        memory_bytes=[blend(low.peak_bytes, high.peak_bytes)],
        fits=low.fits and high.fits,
    )

"""A scaling curve: its points, its baselines, and where more workers stop paying."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from opweave.core.errors import OpweaveError
from opweave.predict.all_reduce import AllReduceModel
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import Job, Point
from opweave.predict.serving import ServingModel
from opweave.predict.site import Site
from opweave.predict.step import WorkerStep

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
    step: WorkerStep
    job: Job
    points: list[Point]
    one: Point  # With one worker.
    alone_steps_per_s: float  # Of one process, with no communication.
    notes: list[str]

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
    """`counts` rise. Of a long list, only some are simulated."""
    model, notes = model_of(step, site, job), list(step.notes)
    if isinstance(model, PipelineModel):
        layers, notes = len(model.layers), notes + model.notes
        if counts[0] > layers:
            raise OpweaveError(
                f"It has {layers} layers, and each worker of a pipeline needs one. Use at most {layers}."
            )
        if counts[-1] > layers:
            notes.append(f"A pipeline of {layers} layers has no use for more than {layers} workers.")
        counts = [count for count in counts if count <= layers]
    chosen = [counts[0]]
    for count in counts[1:]:
        few = len(counts) <= _MOST_SIMULATED or count <= _ALWAYS_SIMULATED
        if few or count >= _GROWTH * chosen[-1] or count == counts[-1]:
            chosen.append(count)
    if isinstance(model, ServingModel):
        model.expect(len(chosen))
        notes.append(_SHARING_NOTES[model.job.sharing])
    points = {count: model.predict(count) for count in chosen}
    for low, high in pairwise(chosen):
        points |= {count: _between(points[low], points[high], count) for count in counts if low < count < high}
    slowdown = step.slowdown_on(site.for_job(1).devices[0])
    calls = job.accumulate * (job.microbatches if isinstance(model, PipelineModel) else 1)
    alone_s = (step.compute_s + step.update_s / calls) * slowdown + step.loading_s
    return Curve(step, job, [points[count] for count in counts], points.get(1) or model.predict(1), 1 / alone_s, notes)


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
    )

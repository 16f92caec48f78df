"""One way to train on a cluster, and how such ways are ranked."""

from collections.abc import Sequence
from dataclasses import dataclass

from opweave.core.cluster import Device
from opweave.predict.point import Job, Point
from opweave.predict.step import WorkerStep

SINGLE, MODEL_PARALLEL = "single", "model-parallel"
ASYNCHRONOUS = "asynchronous"


@dataclass(frozen=True)
class Option:
    job: Job
    step: WorkerStep  # With the batch of one call, or one micro-batch.
    point: Point
    devices: tuple[Device, ...]  # Workers, then servers.
    changes: tuple[str, ...]  # To the mathematics.
    starts_apart: bool = False  # No rank has room for the whole model, so it starts on the meta device.

    @property
    def profiled_batches_per_s(self) -> float:
        return float(f"{self.point.steps_per_s * self.step.scale:.12g}")  # So that rounding errors break no ties.

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.point.interval
        return low * self.step.scale, high * self.step.scale

    @property
    def price_per_hour(self) -> float | None:
        prices = [device.price_per_hour for device in self.devices]
        return None if None in prices else sum(price or 0.0 for price in prices)

    @property
    def is_opweaves(self) -> bool:
        """Whether a `TrainStep` line runs it."""
        return not self.step.is_tensorflow and (self.job.strategy == SINGLE or not self.on_accelerators)

    @property
    def on_accelerators(self) -> bool:
        return any(map(self.step.runs_on_accelerator, self.devices))


def by_speed(option: Option) -> tuple[float, int, int, bool, int]:
    """Ties go to fewer changes to the mathematics, then to fewer devices, then to the simpler option."""
    job = option.job
    return -option.profiled_batches_per_s, len(option.changes), len(option.devices), job.shard_optimizer, job.replicas


def ranked(options: Sequence[Option]) -> list[Option]:
    """By speed, but one that changes the mathematics comes first only if it wins by more than its interval."""
    ordered = sorted(options, key=by_speed)
    if ordered:
        close = [option for option in ordered if option.profiled_batches_per_s >= ordered[0].interval[0]]
        first = min(close, key=_departure)
        ordered = [first, *(option for option in ordered if option is not first)]
    return ordered


def _departure(option: Option) -> tuple[bool, int]:
    return any(change.startswith(ASYNCHRONOUS) for change in option.changes), len(option.changes)

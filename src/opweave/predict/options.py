"""One way to train on a cluster, and how such ways are ranked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeVar

from opweave.core.cluster import Device
from opweave.planners.names import ADVISED_STRATEGIES, SINGLE
from opweave.predict.point import Job, Point
from opweave.predict.step import WorkerStep

ASYNCHRONOUS = "asynchronous"
TIE = 1.02
Item = TypeVar("Item")


@dataclass(frozen=True)
class Option:
    job: Job
    step: WorkerStep  # With the batch of one call, or one micro-batch.
    point: Point
    devices: tuple[Device, ...]  # Workers, then servers.
    changes: tuple[str, ...]  # To the mathematics.
    starts_apart: bool = False  # No rank has room for the whole model, so it starts on the meta device.
    device_map: Mapping[str, int | str] = field(default_factory=dict)  # For a tool other than ModelParallel.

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


def simpler_first(
    items: Sequence[Item], speed: Callable[[Item], float], complexity: Callable[[Item], tuple[int, ...]]
) -> list[Item]:
    """Each place goes to the simplest of those within 2% of the fastest that is left."""
    left, ordered = sorted(items, key=speed, reverse=True), []
    while left:
        close = list(takewhile(lambda item: speed(item) * TIE >= speed(left[0]), left))
        ordered.append(left.pop(min(range(len(close)), key=lambda place: complexity(close[place]))))
    return ordered


def _complexity(option: Option) -> tuple[int, ...]:
    job = option.job
    extras = job.shard_optimizer + job.defer_updates + (job.replicas > 1) + (option.step.kept < 1)
    return ADVISED_STRATEGIES.index(job.strategy), extras, len(option.devices)


def ranked(options: Sequence[Option]) -> list[Option]:
    """By speed. But the first is the simplest within 2%, and changes the mathematics only to gain over its interval."""
    ordered = sorted(options, key=by_speed)
    if not ordered:
        return []
    close = [option for option in ordered if option.profiled_batches_per_s >= ordered[0].interval[0]]
    least = min(map(_departure, close))
    faithful = [option for option in close if _departure(option) == least]
    first = simpler_first(faithful, lambda option: option.profiled_batches_per_s, _complexity)[0]
    return [first, *(option for option in ordered if option is not first)]


def _departure(option: Option) -> tuple[bool, int]:
    return any(change.startswith(ASYNCHRONOUS) for change in option.changes), len(option.changes)

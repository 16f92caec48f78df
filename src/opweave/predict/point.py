"""What is asked of a prediction, and what it gives for one number of workers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.core.arrays import Floats, Ints
from opweave.core.graph import Graph
from opweave.core.picture import Picture, op_of_task
from opweave.core.schedule import Schedule
from opweave.core.timeline import Timeline

COMPUTE, LOADING, LATENCY = "compute on the workers", "loading data", "network latency"
WORKER_LINKS, SERVER_LINK = "network: the workers' links", "network: the server's link"
SERVER_WORK, BUBBLE = "the server's processor", "the pipeline's bubble"
LAUNCHING = "the hosts' kernel launches"
ALL_LINKS = "links"  # A row of the picture that no worker owns, so it comes last.


@dataclass(frozen=True)
class Job:
    strategy: str
    servers: int = 1
    accumulate: int = 1
    order: str = "auto"
    window_bytes: float = math.inf  # Of HTTP/2's flow control.
    split_tensors: bool = True
    defer_updates: bool = False
    microbatches: int = 1
    schedule: str = "auto"
    sharing: str | None = None  # Of a server's link: "turns", as in ParameterServer, or "equal". None goes by the file.
    shard_optimizer: bool = False
    replicas: int = 1  # Of a pipeline.


@dataclass(frozen=True)
class Point:
    """Rates count the profiled batches that the whole cluster finishes."""

    workers: int
    steps_per_s: float
    interval: tuple[float, float]
    batches_per_update: int
    shares: Mapping[str, float]  # Of the time in which each resource is busy, or is waited for.
    queueing_steps_per_s: float | None  # The baseline in which nothing overlaps.
    draw: Callable[[], Picture] | None = None  # None if the point is interpolated.
    memory_bytes: Sequence[float] = ()  # The peak of each worker, and then of each server.
    layers: Sequence[Sequence[str]] = ()  # By worker, if each has only some.
    paces: Sequence[float] = ()  # By worker in the picture, if those of one pace do the same.
    fits: bool = True
    schedule: Schedule | None = None  # Of a pipeline.

    @property
    def peak_bytes(self) -> float:
        return max(self.memory_bytes, default=0.0)

    @property
    def share_beyond_computing(self) -> float:
        return max(1 - sum(self.shares.get(name, 0.0) for name in (COMPUTE, LOADING, LAUNCHING, BUBBLE)), 0.0)

    @property
    def bottleneck(self) -> str:
        return max(self.shares, key=self.shares.__getitem__)


def summarised(rates: Sequence[float] | Floats, most: float = math.inf) -> tuple[float, tuple[float, float]]:
    """The rate over independent runs of equal work, and the range of nine tenths of them."""
    mean = min(1 / float(np.mean(np.reciprocal(rates))), most)
    low, high = np.minimum(np.quantile(rates, [0.05, 0.95]), most).tolist()
    return mean, (min(low, mean), max(high, mean))


def picture(names: Sequence[str], rows: Sequence[str], start_s: Floats, end_s: Floats, shown: Ints) -> Picture:
    """`names` and `rows` are of the tasks in `shown`. Those that take no time are left out."""
    kept = np.flatnonzero(end_s[shown] > start_s[shown]).tolist()
    in_order = sorted(dict.fromkeys(rows[task] for task in kept), key=lambda row: row == ALL_LINKS)
    numbers = {row: number for number, row in enumerate(in_order)}
    graph = Graph(tuple(op_of_task(names[task]) for task in kept))
    lanes = [(numbers[rows[task]],) for task in kept]
    return Picture(graph, Timeline(start_s[shown[kept]].tolist(), end_s[shown[kept]].tolist(), lanes), list(numbers))

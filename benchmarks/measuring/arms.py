"""The ways of running a training step that the benchmarks compare. Each gets its own copy of the model."""

import copy
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import torch

import opweave
from benchmarks.workloads.models import Workload

LEARNING_RATE = 1e-4
SCHEDULES = ("serial", "width", "hill-climb", "auto")
_CALLS_AFTER_SETTLING, _SECONDS_AFTER_SETTLING = 1000, 12.0


@dataclass(frozen=True)
class Tuning:
    fused: bool = False
    channels_last: bool = False
    threads: int = torch.get_num_threads()


class Timed(Protocol):
    def timed_step_s(self) -> float: ...


@dataclass
class Arm:
    step: Callable[..., Any]
    make_batch: Callable[[], tuple[torch.Tensor, ...]]
    threads: int = torch.get_num_threads()
    model: torch.nn.Module | None = None

    def timed_step_s(self) -> float:
        """Every step sees a new batch, made outside the timing, so no arm memorises its way to denormals."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        batch = self.make_batch()
        began = time.perf_counter()
        self.step(*batch)
        return time.perf_counter() - began


def plain_loop(
    workload: Workload,
    tuning: Tuning,
    compile_loss: bool = False,
    backend: str | None = None,
    compile_optimizer: bool = False,
) -> Arm:
    """The ordinary loop. `compile_loss` gives Inductor model and loss together; `backend` compiles the model alone."""
    layout = torch.channels_last if tuning.channels_last else torch.preserve_format
    model = copy.deepcopy(workload.model).to(memory_format=layout)
    optimizer = torch.optim.Adam(
        model.parameters(), LEARNING_RATE, fused=(tuning.fused and not compile_optimizer) or None
    )
    update = torch.compile(lambda: optimizer.step()) if compile_optimizer else optimizer.step
    loss_fn = torch.compile(workload.loss_fn) if compile_loss else workload.loss_fn
    called = torch.compile(model, backend=backend) if backend else model

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_fn(called, *batch).backward()
        update()

    def make_batch() -> tuple[torch.Tensor, ...]:
        return tuple(part.to(memory_format=layout) if part.dim() == 4 else part for part in workload.make_batch())

    return Arm(step, make_batch, tuning.threads, model)


def scheduled(workload: Workload, schedule: str, threads: int | None = None) -> Arm:
    model = copy.deepcopy(workload.model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    step = opweave.TrainStep(model, optimizer, workload.loss_fn, schedule=schedule, threads=threads, strict=True)
    return Arm(step, workload.make_batch, model=model)


def settle(arm: Arm) -> tuple[int, float]:
    """The steps and seconds until a TrainStep has settled."""
    times_s = []
    while not arm.step.settled:
        times_s.append(arm.timed_step_s())
    return len(times_s), sum(times_s)


def finish_close_races(arm: Arm) -> None:
    """They begin after settling."""
    spent_s = 0.0
    for _ in range(_CALLS_AFTER_SETTLING):
        if (spent_s := spent_s + arm.timed_step_s()) > _SECONDS_AFTER_SETTLING:
            break


def best_tuning(workload: Workload) -> Tuning:
    has_images = any(parameter.dim() == 4 for parameter in workload.model.parameters())
    cores = torch.get_num_threads()
    tunings = [
        Tuning(True, channels_last, threads)
        for channels_last in {False, has_images}
        for threads in {cores, max(1, cores // 2)}
    ]
    times_s = interleave({tuning: plain_loop(workload, tuning) for tuning in tunings}, rounds=8)
    torch.set_num_threads(cores)
    return min(tunings, key=times_s.__getitem__)


def interleave(arms: Mapping[Any, Timed], rounds: int, visit_s: float = 0.06) -> dict[Any, float]:
    """Median step times. Each round visits the arms in a new order; a visit's first step only warms the caches."""
    times_s: dict[Any, list[float]] = {name: [] for name in arms}
    shuffler = random.Random(0)
    slowest_s = max(min(arm.timed_step_s() for _ in range(3)) for arm in arms.values())
    steps = max(1, round(visit_s / slowest_s))
    for _ in range(rounds):
        for name in shuffler.sample(list(arms), len(arms)):
            arms[name].timed_step_s()
            times_s[name] += [arms[name].timed_step_s() for _ in range(steps)]
    return {name: median(times) for name, times in times_s.items()}

"""A search is a generator: it yields how to run the next real step, and is sent what was measured."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from opweave.core.plan import Plan
from opweave.core.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Trial:
    plan: Plan | None  # None: plain eager.
    variant: int = 0  # Which of the equivalent graphs.
    kernels: tuple[int, ...] = ()  # Per operator.


@dataclass(frozen=True)
class Observation:
    step_s: float  # The whole call, as the user sees it.
    timeline: Timeline | None  # None for an eager step.


EAGER = Trial(None)
Result = TypeVar("Result")
Steps = Generator[Trial, Observation, Result]

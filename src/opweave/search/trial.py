"""A search is a generator: it yields how to run the next real step, and is sent what was measured."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from opweave.core.plan import Plan
from opweave.core.tiles import Tiling
from opweave.core.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Trial:
    plan: Plan | None  # None: plain eager.
    variant: int = 0  # Which of the equivalent graphs.
    kernels: tuple[int, ...] = ()  # Per operator.
    runners_up: tuple[int, ...] = ()  # Per operator: a kernel that was about as fast, or else the same one.
    tiling: Tiling = ()  # If it has chains, the plan is for the tiled graph.


class Observation(NamedTuple):
    step_s: float
    timeline: Callable[[], Timeline]  # Reading it takes time, and is only possible after a scheduled step.


class Standing(NamedTuple):
    """How long a call takes in plain eager, and as it now runs."""

    eager_s: float
    step_s: float
    eager_won: bool
    speedups: tuple[float, ...] = ()  # From the latest probes in which eager ran long enough to be warm.


EAGER = Trial(None)
OWN_KERNEL = 1  # Where an operator has several: opweave's follows eager's.
Result = TypeVar("Result")
Steps = Generator[Trial, Observation, Result]

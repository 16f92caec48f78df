"""What every runner of a program offers, what a call asks of it, and what comes back."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opweave.capture.optimizer_reader import OptimizerReader
from opweave.runtime.interrupts import InterruptShield
from opweave.search.trial import EAGER, Standing, Trial


class Runner(ABC):
    """One program, with the race between its plans and eager. The caller runs eager when `trial` asks for it."""

    size: int  # In operators.

    @property
    @abstractmethod
    def trial(self) -> Trial:
        """How the next call is to run."""

    @property
    @abstractmethod
    def winner(self) -> Trial | None:
        """None until it has settled."""

    def begin_call(self) -> Trial:
        """`trial`, for the call that is about to run."""
        return self.trial

    @abstractmethod
    def run(self, trial: Trial, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]: ...

    @abstractmethod
    def finished(self, trial: Trial, step_s: float) -> None:
        """Report a call that succeeded, and how long all of it took."""

    @abstractmethod
    def standing(self) -> Standing | None: ...


class StepRequest(NamedTuple):
    loss_scale: float  # The gradient that the backward pass starts from.
    max_norm: float | None
    optimizers: OptimizerReader | None  # Given if clipping and updates may run inside the program.
    shield: InterruptShield


class Mode(enum.Enum):
    """How a call's forward pass ran."""

    SCHEDULED = enum.auto()  # With its backward pass.
    RECORDED = enum.auto()  # Likewise.
    REFUSED = enum.auto()  # Likewise; but the recording showed that the graph cannot have a program.
    TRACED = enum.auto()  # Through Dynamo: in pieces, or as a graph that has no program yet.
    FELL_BACK = enum.auto()  # As a graph that cannot have a program.
    PLAIN = enum.auto()  # Nothing of opweave takes part, not even its update kernel.


class Applied(NamedTuple):
    """How much of the clipping and the update has been done."""

    grad_norm: torch.Tensor | None = None  # Set if the gradients have been clipped.
    updated: Sequence[torch.Tensor] = ()
    is_complete: bool = False


_WITH_BACKWARD = (Mode.SCHEDULED, Mode.RECORDED, Mode.REFUSED)


class StepOutcome(NamedTuple):
    mode: Mode
    scheduled_ops: int = 0
    eager_ops: int = 0
    applied: Applied = Applied()
    runner: Runner | None = None
    trial: Trial | None = None  # Set if the call's time counts in a race.
    is_yardstick: bool = False  # It ran eagerly only for comparison; or scheduled, although eager has won.

    @classmethod
    def of_eager_trial(cls, runner: Runner) -> "StepOutcome":
        is_yardstick = runner.winner is not EAGER
        return cls(Mode.PLAIN, eager_ops=runner.size, runner=runner, trial=EAGER, is_yardstick=is_yardstick)

    @property
    def includes_backward(self) -> bool:
        return self.mode in _WITH_BACKWARD

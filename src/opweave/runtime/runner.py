"""What every runner of a program offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from opweave.search.trial import Trial


class Runner(ABC):
    """One program, with the search for its fastest plan."""

    size: int  # In operators.

    @property
    @abstractmethod
    def trial(self) -> Trial:
        """How the next call is to run."""

    @property
    @abstractmethod
    def winner(self) -> Trial | None:
        """None until the first search has ended."""

    @property
    def is_searching(self) -> bool:
        return self.winner is None

    @abstractmethod
    def run(self, trial: Trial, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]: ...

    @abstractmethod
    def finished(self, trial: Trial, step_s: float) -> None:
        """Report a run that succeeded, and how long it took."""

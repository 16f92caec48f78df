"""Which weights an update has to average. One that is frozen during an accumulation still has its earlier gradient."""

from collections.abc import Iterable

import torch


class TrainedWeights:
    def __init__(self) -> None:
        self._since_update: set[int] = set()

    def note_call(self, parameters: Iterable[torch.Tensor]) -> None:
        """For a call that only accumulates."""
        self._since_update.update(id(parameter) for parameter in parameters if parameter.requires_grad)

    def note_update(self) -> None:
        self._since_update.clear()

    def among(self, parameters: Iterable[torch.Tensor]) -> list[bool]:
        return [parameter.requires_grad or id(parameter) in self._since_update for parameter in parameters]

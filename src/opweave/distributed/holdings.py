"""What one rank has of a model and its optimizers' state. By default: everything, as in one process."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import torch

from opweave.runtime.comm.bucket import Stretch


@dataclass(frozen=True)
class Holdings:
    rank: int = 0
    absent: Set[torch.Tensor] = frozenset()  # With their state.
    writers: Mapping[torch.Tensor, int] = field(default_factory=dict)  # For a checkpoint. Rank 0 writes the rest.
    # Under a sharded optimizer: who has each parameter's state, and this rank's stretch of those that are split.
    state_holders: Mapping[torch.Tensor, Set[int]] = field(default_factory=dict)
    stretches: Mapping[torch.Tensor, Stretch] = field(default_factory=dict)

    def writes(self, value: object) -> bool:
        return self.rank == (self.writers.get(value, 0) if isinstance(value, torch.Tensor) else 0)

    def has_state_of(self, parameter: torch.Tensor) -> bool:
        return parameter not in self.absent and self.rank in self.state_holders.get(parameter, {self.rank})

    def writes_state_of(self, parameter: torch.Tensor) -> bool:
        return self.has_state_of(parameter) if parameter in self.state_holders else self.writes(parameter)

"""A model and its optimizers together: what a rank writes, and a load that can be undone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from opweave.distributed.checkpoint.model_state import ModelState, ModelValues
from opweave.distributed.checkpoint.optimizer_state import OptimizerStates, StateDict
from opweave.distributed.checkpoint.reading import OURS, StoredCheckpoint
from opweave.distributed.holdings import Holdings
from opweave.runtime.updates import parameters_of


class Staged(NamedTuple):
    """This rank's part of a checkpoint, in memory and free of damage."""

    model: ModelValues
    optimizers: list[StateDict]
    undo: list[Callable[[], None]]  # Empty if loading cannot fail.


class TrainingState:
    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = ModelState(model, parameters_of(optimizers))
        self.optimizers = OptimizerStates(optimizers, self.model.names)

    def own_part(self, holdings: Holdings) -> dict[str, Any]:
        model, beside_model = self.model.own_part(holdings)
        optimizer, beside_optimizer = self.optimizers.own_part(holdings)
        return {"model": model, "optimizer": optimizer, OURS: beside_model | beside_optimizer}

    def check(self, stored: StoredCheckpoint) -> None:
        self.model.check(stored)
        self.optimizers.check(stored)

    def stage(self, stored: StoredCheckpoint, holdings: Holdings) -> Staged:
        """It changes nothing."""
        staged = Staged(self.model.read(stored, holdings), self.optimizers.read(stored, holdings), [])
        if self.model.runs_user_code or self.optimizers.runs_user_code:
            staged.undo.extend([self.optimizers.backup(), self.model.backup(holdings)])
        return staged

    def load(self, staged: Staged) -> None:
        self.model.load(staged.model)
        self.optimizers.load(staged.optimizers)

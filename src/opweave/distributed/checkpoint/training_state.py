"""A model and its optimizers together: what a rank writes, and a load that can be undone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from opweave.distributed.checkpoint.model_state import ModelState, ModelValues
from opweave.distributed.checkpoint.optimizer_state import OptimizerStates, StateDict
from opweave.distributed.checkpoint.reading import OURS, Branch, StoredCheckpoint
from opweave.distributed.holdings import Holdings
from opweave.runtime.updates import parameters_of

_BY_RANK = "by_rank"


class Staged(NamedTuple):
    """This rank's part of a checkpoint, in memory and free of damage."""

    model: ModelValues
    optimizers: list[StateDict]
    undo: list[Callable[[], None]]  # Empty if loading cannot fail.


class TrainingState:
    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = ModelState(model, parameters_of(optimizers))
        self.optimizers = OptimizerStates(optimizers, self.model.names)
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", None) or ()  # Each rank has its own values.
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        self._private = [tensor for name, tensor in tensors if name in ignored]

    def own_part(self, holdings: Holdings) -> dict[str, Any]:
        """What this rank writes. Rank 0's private tensors stand for all in plain PyTorch's layout."""
        part = self._laid_out(holdings)
        if self._private and holdings.rank != 0:
            as_their_writer = Holdings(holdings.rank, writers=dict.fromkeys(self._private, holdings.rank))
            part[OURS][_BY_RANK] = {str(holdings.rank): self._laid_out(as_their_writer)}
        return part

    def _laid_out(self, holdings: Holdings) -> dict[str, Any]:
        model, beside_model = self.model.own_part(holdings)
        optimizer, beside_optimizer = self.optimizers.own_part(holdings)
        return {"model": model, "optimizer": optimizer, OURS: beside_model | beside_optimizer}

    def prefer_private_values(self, stored: StoredCheckpoint, rank: int) -> None:
        """From here on, this rank's are read in the place of rank 0's."""
        private = stored.tree.at(OURS, _BY_RANK, str(rank)) if self._private else Branch()
        for name in private.at("optimizer", "state"):
            stored.tree.at(OURS, "without_state").pop(name, None)
        for path in (("model",), ("optimizer", "state"), (OURS, "without_state")):
            stored.tree.at(*path).update(private.at(*path))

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

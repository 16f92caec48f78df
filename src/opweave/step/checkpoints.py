"""`save_checkpoint` and `load_checkpoint`. A failure that a rank survives is raised by all, and training can go on."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.distributed.checkpoint_folder import StoredCheckpoint, commit, new_subfolder_name, write_part
from opweave.distributed.holdings import Holdings
from opweave.distributed.training_state import OURS, TrainingState
from opweave.machine.heap import release_malloc_memory
from opweave.runtime.comm.roll_call import LOADING, SAVING
from opweave.runtime.cuda.device import gpu_of

if TYPE_CHECKING:
    from opweave.distributed.ranks import Ranks

_VERSION = 1


class _SharedFailureError(Exception):
    """Every rank raises it at the same point."""


class Checkpoints:
    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        scaler: torch.amp.GradScaler | None,
        ranks: "Ranks | None",
    ) -> None:
        self._model, self._optimizers, self._scaler, self._ranks = model, optimizers, scaler, ranks
        self._rank = ranks.peers.rank if ranks else 0
        self._replica, self._replicas = (ranks.replica, ranks.replicas) if ranks else (0, 1)
        self._gpu = gpu_of(model)

    def save(self, folder: FilePath) -> None:
        self._with_all_ranks(
            SAVING, self._save, folder, "Cannot save a checkpoint in {}: {}. Any earlier one is whole."
        )

    def load(self, folder: FilePath) -> None:
        self._with_all_ranks(LOADING, self._load, folder, "Cannot load the checkpoint in {}: {}.")

    def _with_all_ranks(self, doing: int, work: Callable[[Path], None], folder: FilePath, complaint: str) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise OpweaveError(f"A checkpoint needs the path of a folder, not {type(folder).__name__}.")
        ranks, failure = self._ranks, None
        with ranks.working() if ranks else nullcontext(), torch.inference_mode(False):
            if ranks:
                ranks.finish_transfers()
                ranks.call_roll(doing).confirm()
            try:
                work(Path(folder))
            except _SharedFailureError as error:
                failure = error
        torch.clear_autocast_cache()
        release_malloc_memory()
        if failure:
            raise OpweaveError(complaint.format(folder, failure)) from failure.__cause__

    def _gathered(self, value: Any) -> list[Any]:
        return self._ranks.peers.gathered(value) if self._ranks else [value]

    def _together(self, work: Callable[[], Any], remark: str = "") -> list[Any]:
        """Each rank's result, unless any has failed."""
        result = problem = cause = None
        try:
            result = work()
        except Exception as error:
            problem, cause = str(error) if isinstance(error, OpweaveError | OSError) else repr(error), error
        problems, results = zip(*self._gathered((problem, result)), strict=True)
        for rank, problem in enumerate(problems):
            if problem:
                where = f", on rank {rank}" if len(set(problems)) > 1 else ""
                raise _SharedFailureError(problem.rstrip(".") + where + remark) from cause
        return list(results)

    def _holdings(self, loading: bool) -> AbstractContextManager[Holdings]:
        return self._ranks.holdings(loading) if self._ranks else nullcontext(Holdings())

    def _save(self, folder: Path) -> None:
        subfolder = folder / self._gathered(new_subfolder_name())[0]
        progress = self._progress()
        with self._holdings(loading=False) as holdings:

            def write() -> Any:
                state = TrainingState(self._model, self._optimizers).own_part(holdings)
                if self._rank == 0:
                    state[OURS]["progress"] = progress
                return write_part(subfolder, self._rank, state)

            try:
                parts = self._together(write)
            except _SharedFailureError:
                shutil.rmtree(subfolder, ignore_errors=True)
                raise
        self._together(lambda: commit(subfolder, parts) if self._rank == 0 else None)

    def _progress(self) -> dict[str, Any]:
        """What an exact resume needs beside the model and the optimizers."""
        generators = {"replica": self._replica, "cpu": torch.get_rng_state()}
        if self._gpu:
            generators["cuda"] = torch.cuda.get_rng_state(self._gpu.device)
        return {
            "version": _VERSION,
            "replicas": self._replicas,
            "generators": self._gathered(generators),
            "scaler": self._scaler.state_dict() if self._scaler else {},
            "strategy": self._ranks.progress() if self._ranks else {},
        }

    def _load(self, folder: Path) -> None:
        state, progress = TrainingState(self._model, self._optimizers), {}
        opened: list[StoredCheckpoint] = []

        def check() -> None:
            opened.append(stored := StoredCheckpoint(folder))
            progress.update(stored.read(stored.tree.get(OURS, {}).get("progress", {})))
            if progress.get("version", _VERSION) > _VERSION:
                raise OpweaveError("a later release of opweave wrote it")
            state.check(stored)

        self._together(check)
        with self._holdings(loading=True) as holdings:
            self._together(lambda: state.load(opened[0], holdings), "; the model is now partly loaded")
        if self._ranks:
            self._ranks.resume(progress.get("strategy", {}))
        if self._scaler and progress.get("scaler"):
            self._scaler.load_state_dict(progress["scaler"])
        if progress.get("replicas") == self._replicas:  # Otherwise the ranks' batches are others anyway.
            self._restore_generators(progress["generators"])

    def _restore_generators(self, by_rank: Sequence[dict[str, Any]]) -> None:
        if self._ranks and len(by_rank) == self._ranks.peers.size:
            own = by_rank[self._rank]
        else:
            own = next(generators for generators in by_rank if generators["replica"] == self._replica)
        torch.set_rng_state(own["cpu"])
        if self._gpu and "cuda" in own:
            torch.cuda.set_rng_state(own["cuda"], self._gpu.device)

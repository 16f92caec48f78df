"""`save_checkpoint` and `load_checkpoint`. A failure that a rank survives is raised by all, and training can go on."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from opweave.core.errors import OpweaveError, OpweaveWarning
from opweave.core.files import FilePath
from opweave.distributed.checkpoint.folder import Save, read_metadata
from opweave.distributed.checkpoint.reading import OURS, StoredCheckpoint, opened_checkpoint
from opweave.distributed.checkpoint.storage import Storage, storage_at
from opweave.distributed.checkpoint.training_state import Staged, TrainingState
from opweave.distributed.checkpoint.writing import Written, metadata_of, write_part
from opweave.distributed.holdings import Holdings
from opweave.machine.heap import release_malloc_memory
from opweave.runtime.comm.roll_call import LOADING, SAVING
from opweave.runtime.cuda.device import gpu_of
from opweave.runtime.interrupts import InterruptShield

if TYPE_CHECKING:
    from opweave.distributed.ranks import Ranks

_VERSION = 1
_MOST_READINGS = 20  # Of a folder whose checkpoint other saves keep replacing.
Result = TypeVar("Result")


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
        self._gpu = gpu_of(model.parameters())

    def save(self, folder: FilePath) -> None:
        complaint = "Cannot save a checkpoint in {}: {}. Any earlier one is whole."
        parts = self._with_all_ranks(SAVING, self._save, folder, complaint)
        if not_allowed := next(filter(None, (part.not_allowed for part in parts)), None):
            warnings.warn(f"The checkpoint in {folder} is saved, but {not_allowed}.", OpweaveWarning, stacklevel=3)

    def load(self, folder: FilePath) -> None:
        self._with_all_ranks(LOADING, self._load, folder, "Cannot load the checkpoint in {}: {}. Nothing has changed.")

    def _with_all_ranks(
        self, doing: int, work: Callable[[Storage], Result], folder: FilePath, complaint: str
    ) -> Result:
        if not isinstance(folder, str | os.PathLike):
            raise OpweaveError(f"A checkpoint needs the path or URL of a folder, not {type(folder).__name__}.")
        ranks = self._ranks
        try:
            with ranks.working() if ranks else nullcontext(), torch.inference_mode(False):
                if ranks:
                    ranks.finish_transfers()
                    ranks.call_roll(doing).confirm()
                try:
                    return work(self._on_all(lambda: storage_at(folder)))
                except _SharedFailureError as error:
                    problem, cause = str(error), error.__cause__  # Raised in here, it would stop the ranks.
        finally:
            torch.clear_autocast_cache()
            release_malloc_memory()
        raise OpweaveError(complaint.format(folder, problem)) from cause

    def _gathered(self, value: Result) -> list[Result]:
        return self._ranks.peers.gathered(value) if self._ranks else [value]

    def _on_all(self, work: Callable[[], Result]) -> Result:
        """This rank's result, unless any has failed."""
        problem = cause = None
        try:
            result = work()
        except Exception as error:
            problem, cause = _described(error), error
        problems = self._gathered(problem)
        for rank, problem in enumerate(problems):
            if problem:
                where = f", on rank {rank}" if len(set(problems)) > 1 else ""
                raise _SharedFailureError(problem.rstrip(".") + where) from cause
        return result

    def _on_rank_0(self, work: Callable[[], Result]) -> Result:
        """Every rank gets the result."""
        result = self._on_all(lambda: work() if self._rank == 0 else None)
        return cast(Result, self._ranks.peers.shared(result) if self._ranks else result)

    def _state(self) -> TrainingState:
        return self._on_all(lambda: TrainingState(self._model, self._optimizers))

    @contextmanager
    def _held_state(self, loading: bool) -> Iterator[tuple[TrainingState, Holdings]]:
        """The ranks keep their parts, unless a `state_dict()` of the user's needs everything in one place."""
        if self._ranks is None:
            yield self._state(), Holdings()
            return
        with self._ranks.holdings(loading) as holdings:
            state = self._state()
            needs_weights = any(self._gathered(bool(holdings.writers) and state.model.computes_tensors))
            is_apart = any(self._gathered(bool(holdings.writers or holdings.state_holders)))
            if not needs_weights and (loading or not is_apart or self._agree_in_rests(state)):
                yield state, holdings
                return
        self._ranks.make_whole()
        state = self._state()
        if not loading and not self._agree_in_rests(state):
            raise _SharedFailureError(
                "an optimizer's state_dict() has values outside its parameters' state that differ between the ranks, "
                "since each updates only a part. Keep them in optimizer.state[parameter]"
            )
        yield state, Holdings(self._rank)

    def _agree_in_rests(self, state: TrainingState) -> bool:
        return len(set(self._gathered(self._on_all(state.optimizers.checksum_of_rests)))) == 1

    def _save(self, storage: Storage) -> list[Written]:
        progress = self._progress()
        with ExitStack() as cleanup:
            save: Save

            def begin() -> str:
                nonlocal save
                save = Save(storage)
                cleanup.callback(save.close)
                return save.subfolder

            def write() -> Written:
                part = state.own_part(holdings)
                if self._rank == 0:
                    part[OURS]["progress"] = progress
                return write_part(storage, subfolder, self._rank, part)

            with self._held_state(loading=False) as (state, holdings):
                subfolder = self._on_rank_0(begin)
                parts = self._gathered(self._on_all(write))

            def commit() -> None:
                save.commit(metadata_of(storage, subfolder, parts))
                cleanup.close()  # Before any rank goes on, and perhaps lists the folder.

            self._on_rank_0(commit)
        return parts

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

    def _load(self, storage: Storage) -> None:
        """All ranks read the checkpoint that rank 0 sees. If a save removes it meanwhile, they read the new one."""
        metadata = self._on_rank_0(lambda: read_metadata(storage))
        for _ in range(_MOST_READINGS):
            try:
                return self._load_from(storage, metadata)
            except _SharedFailureError:
                tried, metadata = metadata, self._on_rank_0(lambda: read_metadata(storage))
                if metadata == tried:
                    raise
        raise _SharedFailureError(f"other saves replaced it {_MOST_READINGS} times while it was being read")

    def _load_from(self, storage: Storage, metadata: bytes) -> None:
        with ExitStack() as files, InterruptShield() as shield:
            stored = self._on_all(lambda: files.enter_context(opened_checkpoint(storage, metadata)))
            progress = self._on_all(lambda: self._checked_progress(stored))
            with self._held_state(loading=True) as (state, holdings):
                staged = self._on_all(lambda: state.stage(stored, holdings))
                shield.hold()
                self._load_or_undo(state, staged)
            self._resume(progress)

    def _checked_progress(self, stored: StoredCheckpoint) -> dict[str, Any]:
        progress: dict[str, Any] = stored.read(stored.tree.at(OURS, "progress"))
        if progress.get("version", _VERSION) > _VERSION:
            raise OpweaveError("a later release of opweave wrote it")
        state = TrainingState(self._model, self._optimizers)
        state.prefer_private_values(stored, self._rank)
        state.check(stored)
        return progress

    def _load_or_undo(self, state: TrainingState, staged: Staged) -> None:
        try:
            self._on_all(lambda: state.load(staged))
        except _SharedFailureError as failure:
            if not staged.undo:  # Nothing but a lack of memory is known to lead here.
                raise OpweaveError(f"The checkpoint is only partly loaded: {failure}.") from failure.__cause__
            for undo in staged.undo:
                undo()
            raise

    def _resume(self, progress: dict[str, Any]) -> None:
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


def _described(error: BaseException) -> str:
    """When a write fails, `torch.save` raises an error of its own on top of the system's."""
    if isinstance(error, OpweaveError | OSError):
        return str(error)
    if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError | RuntimeError):
        return _described(error.__context__)
    return repr(error)

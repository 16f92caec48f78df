"""The other ranks. All communication goes through here, so that any failure becomes one error that names a rank.

It runs on groups of our own over the default group's ranks, so the user's collectives cannot be confused with ours.
"""

import atexit
import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from opweave.capture.communication import OWN_GROUP
from opweave.core.errors import OpweaveError
from opweave.runtime.comm.board import Boards, share_boards
from opweave.runtime.comm.faults import Faults, raised

Shared = TypeVar("Shared")
Work = Any  # torch.distributed's handle on an operation in flight.

_LEAST_PATIENCE_S = 600  # For starting up and for planning, which are not stalls.
_READY_TAG = 1


class Peers:
    def __init__(self, timeout_s: float, on_cuda: bool) -> None:
        timeout = timedelta(seconds=min(timeout_s, 1e8))
        self._patience = max(timeout, timedelta(seconds=_LEAST_PATIENCE_S))
        backend = "nccl" if on_cuda and dist.is_nccl_available() else "gloo"
        _join_default_group(backend, self._patience)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.members: Sequence[int] = range(self.size)  # Their ranks in the whole job.
        self.failure: str | None = None
        self.boards: Boards | None = None
        self._timeout_s = timeout_s
        try:
            if _default_group_serves_cpus():  # It fails at once if a rank is already dead; making a group would wait.
                dist.all_reduce(torch.zeros(1, device="cpu"))
            lifeline = _new_group("gloo", self._patience)
            dist.barrier(lifeline)
            self.control = _new_group("gloo", timeout)  # Small messages must not queue behind...
            self.bulk = _new_group(backend, timeout)  # ...gradients and activations.
            self._faults = Faults([self.control, self.bulk], lifeline, timeout_s)
        except RuntimeError as error:
            raise OpweaveError(
                f"Rank {self.rank} could not reach the other ranks; one may have died: {error}"
            ) from error
        self._groups = [self.control, self.bulk, lifeline]

    def share_memory(self, space_bytes: int, is_able: bool) -> None:
        """Every rank calls it. If all are on one machine, they then have `boards`."""
        self.boards = share_boards(self.gathered, self.rank, space_bytes, is_able, self._timeout_s)
        self._faults.boards = self.boards

    @property
    def connected(self) -> bool:
        return self.failure is None and bool(self._groups) and dist.is_initialized()

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        if self.failure:
            raise OpweaveError(self.failure)
        try:
            yield
        except OpweaveError:
            raise
        except RuntimeError as error:
            self.failure = f"Training has stopped because {self._faults.diagnose(error).rstrip('.')}."
            raise OpweaveError(self.failure) from error

    def abandon(self, error: BaseException) -> None:
        """This rank cannot go on; stop the others."""
        if self.connected:
            verdict = raised(self.rank, error)
            self.failure = f"Training has stopped because {verdict}."
            self._faults.announce(verdict)

    def all_leave_after(self, calls: int) -> bool:
        """This rank leaves with an error. If all do so at the same point, none waits, and none needs stopping."""
        return self.connected and self._faults.all_leave_after(calls)

    def subgroup(self, ranks: list[int], timeout_s: float) -> dist.ProcessGroup | None:
        """Every rank calls it; those outside get None."""
        with self.communicating():
            group = _new_group("gloo", timedelta(seconds=min(timeout_s, 1e8)), ranks)
            dist.barrier(self.control)  # Or the next group's ranks might time out waiting for this one's.
        self._groups += [group] * (self.rank in ranks)
        return group if self.rank in ranks else None

    def as_grid(self, rows: int) -> tuple["Peers", "Peers"]:
        """Every rank calls it. Returns its row, of consecutive ranks, and its column."""
        width = self.size // rows
        own_row = self._part([range(first, first + width) for first in range(0, self.size, width)])
        return own_row, self._part([range(first, self.size, width) for first in range(width)])

    def _part(self, parts: Sequence[range]) -> "Peers":
        groups = [self.subgroup(list(ranks), self._timeout_s) for ranks in parts for _ in ("control", "bulk")]
        control, bulk = filter(None, groups)
        self._faults.groups += (control, bulk)
        return _SomePeers(self, next(ranks for ranks in parts if self.rank in ranks), control, bulk)

    def close(self, together: bool = True) -> None:
        if self.connected:
            with contextlib.suppress(RuntimeError):  # Nobody hangs up before all have heard the last message.
                if together:
                    dist.barrier(self.control)
            for group in self._groups:
                with contextlib.suppress(ValueError):  # It has gone with an earlier default group.
                    dist.destroy_process_group(group)
        self._groups = []
        if self.boards:
            self.boards.close()
        self.boards = None

    def wait(self, *works: Work) -> None:
        with self.communicating():
            for work in works:
                work.wait()

    def start_send(self, tensor: torch.Tensor, rank: int, tag: int) -> Work:
        with self.communicating():
            return self.control.send([tensor], rank, tag)

    def start_receive(self, tensor: torch.Tensor, rank: int, tag: int) -> Work:
        with self.communicating():
            return self.control.recv([tensor], rank, tag)

    def summed(self, numbers: Sequence[float]) -> list[float]:
        total = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        with self.communicating():
            dist.all_reduce(total, group=self.control)
        return total.tolist()

    def gathered(self, value: Shared) -> list[Shared]:
        values = [value] * self.size
        with self.communicating():
            dist.all_gather_object(values, value, self.control)
        return values

    def shared(self, value: Shared) -> Shared:
        """Rank 0's value, which it may take long to work out."""
        box, ready = [value], torch.zeros(1, device="cpu")
        with self.communicating():
            if self.rank == 0:
                self.wait(*[self.start_send(ready, rank, _READY_TAG) for rank in self.others])
            else:
                self.start_receive(ready, 0, _READY_TAG).wait(self._patience)
            dist.broadcast_object_list(box, self.members[0], self.control)
        return box[0]


class _SomePeers(Peers):
    """Numbered from 0. A failure among them is the whole job's."""

    def __init__(self, job: Peers, members: Sequence[int], control: dist.ProcessGroup, bulk: dist.ProcessGroup) -> None:
        self._job, self.members, self.control, self.bulk = job, members, control, bulk
        self.rank, self.size = members.index(job.rank), len(members)
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self.boards, self._patience = None, job._patience

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        with self._job.communicating():
            yield


def _new_group(backend: str, timeout: timedelta, ranks: list[int] | None = None) -> dist.ProcessGroup:
    return dist.new_group(ranks, timeout, backend, group_desc=OWN_GROUP)  # type: ignore[no-any-return]


def _default_group_serves_cpus() -> bool:
    """Its backends read like "cpu:gloo,cuda:nccl"."""
    return any(pair.startswith("cpu:") for pair in dist.get_backend_config().split(","))


def _join_default_group(backend: str, timeout: timedelta) -> None:
    if not dist.is_available():
        raise OpweaveError("This build of torch has no torch.distributed, which parallel= needs.")
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise OpweaveError(
            f"parallel= needs a process group, and {missing[0]} is not set. Start the script with "
            "torchrun --nproc-per-node N, or call torch.distributed.init_process_group() first."
        )
    dist.init_process_group(backend, timeout=timeout)
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)

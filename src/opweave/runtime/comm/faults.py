"""Finds out which rank a failure began with, and stops the others.

A rank that fails closes its connections, so whoever waits for it fails at once and does the same. Each leaves word
in the store that it was only waiting. The rank that leaves none has died, if its last connection is closed too, or
else has stalled. The first verdict in the store is the one that all report.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from opweave.runtime.comm.board import Boards

_UNUSED_TAG = 2**31 - 1
_ANSWER_S, _VERDICT_S = 3.0, 10.0  # How long to wait for the other ranks' word, and for any verdict.
Result = TypeVar("Result")


class Faults:
    def __init__(self, groups: Sequence[dist.ProcessGroup], lifeline: dist.ProcessGroup, timeout_s: float) -> None:
        """Nothing is ever received on `lifeline`, so its connections close only when a process ends."""
        self.groups, self._lifeline, self._timeout_s = list(groups), lifeline, timeout_s
        self.boards: Boards | None = None
        job = [uuid.uuid4().hex]  # torchrun keeps its store when it restarts the ranks, with the earlier verdict in it.
        dist.broadcast_object_list(job, 0, lifeline)
        self._store = dist.PrefixStore(job[0], lifeline.get_group_store())
        self._rank, self._size = lifeline.rank(), lifeline.size()
        self._others = [rank for rank in range(self._size) if rank != self._rank]

    def announce(self, verdict: str) -> None:
        """This rank is the cause."""
        is_named = _attempt(lambda: self._settle_on(verdict)) == verdict
        self._hang_up()
        self._linger(is_named)

    def all_leave_after(self, calls: int) -> bool:
        return _attempt(lambda: self._count_up_to(self._size, f"leaving/{calls}", own=1)) == self._size

    def _count_up_to(self, wanted: int, key: str, own: int) -> int:
        """Adds to a count in the store, and waits a while for the other ranks to do so. Returns how far it got."""
        deadline, count = time.monotonic() + _ANSWER_S, self._store.add(key, own)
        while count < wanted and time.monotonic() < deadline:
            time.sleep(0.05)
            count = self._store.add(key, 0)
        return count

    def diagnose(self, error: Exception) -> str:
        """Communication failed with `error`; say which rank is the cause."""
        timed_out = is_timeout(error)
        answered = _attempt(self._answer, _ANSWER_S)
        self._hang_up()
        if answered and (verdict := _attempt(lambda: self._inquire(timed_out), _VERDICT_S + _ANSWER_S)):
            self._linger(is_named=False)
            return verdict
        if ended := [rank for rank in self._others if self._has_ended(rank)]:
            return _died(ended)
        return "rank 0, whose host keeps the job's store, has stalled or cannot be reached"

    def _answer(self) -> str:
        self._store.set(f"waiting/{self._rank}", "yes")
        return "answered"

    def _inquire(self, timed_out: bool) -> str:
        began = time.monotonic()
        while not self._store.check(["verdict"]):
            ended = [rank for rank in self._others if self._has_ended(rank)]  # First: a rank answers before it ends.
            silent = [rank for rank in self._others if not self._store.check([f"waiting/{rank}"])]
            waited_s = time.monotonic() - began
            if dead := [rank for rank in ended if rank in silent]:
                return self._settle_on(_died(dead))
            if timed_out and silent and (len(silent) == 1 or waited_s > _ANSWER_S):
                stalled = f"{_named(silent)} stalled, or ran out of data: nothing came within timeout_s"
                return self._settle_on(f"{stalled}={self._timeout_s:g}")
            if waited_s > (_ANSWER_S if timed_out else _VERDICT_S):
                everyone = "every rank was waiting for another, so a link is down or too slow for timeout_s"
                return self._settle_on(f"the connection to {_named(silent)} is lost" if silent else everyone)
            time.sleep(0.05)
        return self._store.get("verdict").decode()

    def _settle_on(self, verdict: str) -> str:
        return self._store.compare_set("verdict", "", verdict).decode()

    def _linger(self, is_named: bool) -> None:
        """The store may end with this process, and torchrun ends all ranks with the first.

        So each waits until all have the verdict but the rank that it names, which may be dead and is never counted.
        """
        _attempt(lambda: self._count_up_to(self._size - 1, "told", own=0 if is_named else 1))

    def _has_ended(self, rank: int) -> bool:
        try:
            self._lifeline.send([torch.zeros(1)], rank, _UNUSED_TAG)
        except RuntimeError:
            return True
        return False

    def _hang_up(self) -> None:
        if self.boards:
            self.boards.hang_up()
        for group in self.groups:
            hang_up(group)


def hang_up(group: dist.ProcessGroup) -> None:
    if group.name() != "gloo":
        group.abort()
        return
    for rank in range(group.size()):  # Gloo has no abort, but a receive that times out closes all of its connections.
        if rank != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1)], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def is_timeout(error: Exception) -> bool:
    return "timed out" in str(error).lower() or "timeout" in str(error).lower()


def raised(rank: int, error: BaseException) -> str:
    verdict = f"rank {rank} raised {type(error).__name__}: {str(error)[:1000]}"
    return verdict.encode(errors="replace").decode().rstrip(".: ")


def _attempt(work: Callable[[], Result], limit_s: float = 2 * _ANSWER_S) -> Result | None:
    """None if the store is gone, or does not answer: its own time-out is far too long."""
    results: list[Result] = []

    def run() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(work())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(limit_s)
    return results[0] if results else None


def _named(ranks: Sequence[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")


def _died(ranks: Sequence[int]) -> str:
    return f"{_named(ranks)} died, or ran out of data and exited"

"""Memory that the ranks of one machine share. Each writes a board of its own, and reads the others'.

A board is an anonymous file: it has no name and takes no room in /dev/shm, and it goes with the last process that has
it. Another rank opens it through /proc, which only the same user may do. A lock on it shows that its owner lives.
"""

import mmap
import os
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if sys.platform == "linux":  # Elsewhere no board is made.
    import fcntl

POSTED, TAKEN, ROLLS, _HUNG_UP = range(0, 64, 16)  # Counters, each in a cache line of its own.
_COUNTER_BYTES, _TOKEN_BYTES, _HEAD_BYTES = 256, 16, 4096
_ROLL_SLOTS, _ROLL_WORDS = 4, 4
_LOOK_EVERY_S = 0.05
_MOST_RANKS = 16  # Each reads all the others' gradients.
Gather = Callable[[Any], list[Any]]


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)
        whole = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.counters = whole[:_COUNTER_BYTES].view(torch.int32)
        rolls = whole[_COUNTER_BYTES:][: 8 * _ROLL_SLOTS * _ROLL_WORDS]
        self.rolls = rolls.view(torch.int64).view(_ROLL_SLOTS, _ROLL_WORDS).numpy()
        self.space = whole[_HEAD_BYTES:]

    @property
    def token(self) -> bytes:
        return self.memory[_HEAD_BYTES - _TOKEN_BYTES : _HEAD_BYTES]

    def is_abandoned(self) -> bool:
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return bool(self.counters[_HUNG_UP])
        return True


class Boards:
    """A failure is a RuntimeError, as in torch.distributed."""

    def __init__(self, boards: list[Board], rank: int, timeout_s: float) -> None:
        self.by_rank, self.own, self._timeout_s = boards, boards[rank], timeout_s
        self._rolls = 0

    def raise_counter(self, counter: int, value: int) -> None:
        torch.ops.opweave.raise_counter.default(self.own.counters, counter, value)

    def await_counter(self, rank: int, counter: int, value: int) -> None:
        board, began = self.by_rank[rank], time.monotonic()
        reaches = torch.ops.opweave.await_counter.default
        while not reaches(board.counters, counter, value, _LOOK_EVERY_S):
            if board.is_abandoned() and not reaches(board.counters, counter, value, 0.0):
                raise RuntimeError(f"Rank {rank} has left")
            if time.monotonic() - began > self._timeout_s:
                raise RuntimeError(f"Timed out waiting for rank {rank}")

    def answer_roll(self, words: list[int]) -> int:
        """Returns the roll call's number. A rank is at most one ahead, since it confirms each before the next."""
        self._rolls += 1
        self.own.rolls[self._rolls % _ROLL_SLOTS] = words
        self.raise_counter(ROLLS, self._rolls)
        return self._rolls

    def answer_of(self, rank: int, roll: int) -> list[int]:
        self.await_counter(rank, ROLLS, roll)
        return self.by_rank[rank].rolls[roll % _ROLL_SLOTS].tolist()  # type: ignore[no-any-return]

    def hang_up(self) -> None:
        self.raise_counter(_HUNG_UP, 1)

    def close(self) -> None:
        self.hang_up()
        for board in self.by_rank:
            os.close(board.descriptor)


def share_boards(gather: Gather, rank: int, space_bytes: int, is_able: bool, timeout_s: float) -> Boards | None:
    """Every rank calls it. All get None unless all are on one machine, and could open each other's."""
    opened: list[Board] = []
    address = None
    try:
        if is_able and os.environ.get("OPWEAVE_SHARED_MEMORY") != "0":
            opened.append(own := _new_board(space_bytes))
            address = _machine(), f"/proc/{os.getpid()}/fd/{own.descriptor}", own.token
    except (OSError, AttributeError):
        pass
    addresses, boards = gather(address), []
    try:
        if 1 < len(addresses) <= _MOST_RANKS and all(addresses) and len({machine for machine, *_ in addresses}) == 1:
            for other, (_, path, token) in enumerate(addresses):
                if other != rank:
                    opened.append(Board(os.open(path, os.O_RDWR | os.O_CLOEXEC)))
                boards += [board] if (board := opened[0 if other == rank else -1]).token == token else []
    except (OSError, ValueError):
        pass
    if all(gather(len(boards) == len(addresses))):
        return Boards(boards, rank, timeout_s)
    for board in opened:
        os.close(board.descriptor)
    return None


def _new_board(space_bytes: int) -> Board:
    descriptor = os.memfd_create("opweave")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, _HEAD_BYTES + space_bytes)  # Pages are taken only when they are touched.
    os.pwrite(descriptor, secrets.token_bytes(_TOKEN_BYTES), _HEAD_BYTES - _TOKEN_BYTES)
    board = Board(descriptor)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    return board


def _machine() -> tuple[object, ...]:
    """Ranks in network namespaces of their own are meant to be apart."""
    namespaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))
    return Path("/proc/sys/kernel/random/boot_id").read_text(), *namespaces, os.getuid()

"""The kernels of reductions and gathers: through shared memory on one machine, and else through torch.distributed.

A caller fills a flat tensor from `space`, and passes it on. Every start returns a function that waits for the result.
All ranks start the same transfers in the same order.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, cycle

import torch
import torch.distributed as dist

from opweave.runtime.comm.board import POSTED, TAKEN, Boards
from opweave.runtime.comm.peers import Peers, Work

Result = Callable[[], torch.Tensor]
Deliver = Callable[[int, torch.Tensor], None]  # Takes a rank's part of a gather, and must not keep it.
ALIGNMENT_BYTES = 64
_TAGS = 2**12


class Collectives:
    def __init__(self, peers: Peers, has_executor: bool) -> None:
        self.peers, self.has_executor = peers, has_executor
        self._tags = cycle(range(_TAGS))

    def begin_round(self) -> None:
        """Call it before an update's first transfer, once this rank has finished all earlier ones."""

    def space(self, like: torch.Tensor, count: int, most: int | None = None) -> torch.Tensor:
        """`most` is the largest count on any rank, if they differ."""
        if self.has_executor and like.is_cpu:
            return torch.ops.opweave.recycled_bytes(count * like.itemsize).view(like.dtype)  # type: ignore[no-any-return]
        return like.new_empty(count)

    def start_sum(self, flat: torch.Tensor) -> Result:
        with self.peers.communicating():
            work = self.peers.bulk.allreduce([flat])

        def result() -> torch.Tensor:
            self.peers.wait(work)
            return flat

        return result

    def start_sum_of_share(self, flat: torch.Tensor, counts: Sequence[int]) -> Result:
        """`flat` has each rank's share in turn. Gloo's own reduce-scatter sends as much as an all-reduce."""
        own, size = counts[self.peers.rank], self.peers.size
        arriving = Collectives.space(self, flat, own * size)
        works = self._start_all_to_all(arriving, flat, [own] * size, list(counts))

        def result() -> torch.Tensor:
            self.peers.wait(*works)
            return self._summed(list(arriving.view(size, own)))

        return result

    def start_gather(self, own: torch.Tensor, counts: Sequence[int], deliver: Deliver) -> Callable[[], None]:
        peers = self.peers
        sent = [0 if rank == peers.rank else len(own) for rank in range(peers.size)]
        got = [0 if rank == peers.rank else count for rank, count in enumerate(counts)]
        arriving = Collectives.space(self, own, sum(got))
        leaving = own if len(peers.others) == 1 else own.repeat(len(peers.others))
        works = self._start_all_to_all(arriving, leaving, got, sent)

        def finish() -> None:
            peers.wait(*works)
            for rank, part in enumerate(arriving.split(got)):
                if rank != peers.rank:
                    deliver(rank, part)

        return finish

    def _start_all_to_all(
        self, arriving: torch.Tensor, leaving: torch.Tensor, got: list[int], sent: list[int]
    ) -> list[Work]:
        """Gloo's own sends first, so its request for the other part waits, and a link works one way at a time."""
        peers = self.peers
        with peers.communicating():
            if not arriving.is_cpu:
                return [dist.all_to_all_single(arriving, leaving, got, sent, peers.bulk, async_op=True)]
            targets, sources, tag = arriving.split(got), leaving.split(sent), next(self._tags)
            works = [peers.bulk.recv([targets[rank]], rank, tag) for rank in peers.others if got[rank]]
            works += [peers.bulk.send([sources[rank]], rank, tag) for rank in peers.others if sent[rank]]
        targets[peers.rank].copy_(sources[peers.rank])
        return works

    def _summed(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """In the order of the ranks, so that all get the same bits."""
        if len(parts) == 1:
            return parts[0]
        total = torch.add(parts[0], parts[1], out=Collectives.space(self, parts[0], len(parts[0])))
        for part in parts[2:]:
            total.add_(part)
        return total


class SharedCollectives(Collectives):
    """A transfer lies at the same place on every board. A rank reads its result from all of them, with no help."""

    def __init__(self, peers: Peers, boards: Boards) -> None:
        super().__init__(peers, has_executor=True)
        self._boards = boards
        self._used_bytes = self._posted = self._taken = 0
        self._taken_early: set[int] = set()
        self._place: int | None = None  # Of the latest space, unless that did not fit.

    def begin_round(self) -> None:
        self._await_all(TAKEN, self._posted)
        self._used_bytes = 0

    def space(self, like: torch.Tensor, count: int, most: int | None = None) -> torch.Tensor:
        end = self._used_bytes + (count if most is None else most) * like.itemsize
        if not like.is_cpu or end > len(self._boards.own.space):
            self._place = None
            return super().space(like, count)
        self._place, self._used_bytes = self._used_bytes, -(-end // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        return self._boards.own.space[self._place : self._place + count * like.itemsize].view(like.dtype)

    def start_sum(self, flat: torch.Tensor) -> Result:
        return super().start_sum(flat) if self._place is None else self._start_summing(flat, 0, len(flat))

    def start_sum_of_share(self, flat: torch.Tensor, counts: Sequence[int]) -> Result:
        if self._place is None:
            return super().start_sum_of_share(flat, counts)
        return self._start_summing(flat, [0, *accumulate(counts)][self.peers.rank], counts[self.peers.rank])

    def start_gather(self, own: torch.Tensor, counts: Sequence[int], deliver: Deliver) -> Callable[[], None]:
        if (place := self._place) is None:
            return super().start_gather(own, counts, deliver)
        number = self._post()

        def finish() -> None:
            self._await_all(POSTED, number)
            for rank in self.peers.others:
                deliver(rank, self._view(rank, place, counts[rank], own.dtype))
            self._note_taken(number)

        return finish

    def _start_summing(self, flat: torch.Tensor, first: int, count: int) -> Result:
        assert self._place is not None
        place, number = self._place + first * flat.itemsize, self._post()

        def result() -> torch.Tensor:
            self._await_all(POSTED, number)
            total = self._summed([self._view(rank, place, count, flat.dtype) for rank in range(self.peers.size)])
            self._note_taken(number)
            return total

        return result

    def _view(self, rank: int, place: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self._boards.by_rank[rank].space[place : place + count * dtype.itemsize].view(dtype)

    def _post(self) -> int:
        self._posted += 1
        self._boards.raise_counter(POSTED, self._posted)
        return self._posted

    def _note_taken(self, number: int) -> None:
        self._taken_early.add(number)
        while self._taken + 1 in self._taken_early:
            self._taken += 1
            self._taken_early.remove(self._taken)
        self._boards.raise_counter(TAKEN, self._taken)

    def _await_all(self, counter: int, value: int) -> None:
        with self.peers.communicating():
            for rank in self.peers.others:
                self._boards.await_counter(rank, counter, value)


def collectives_of(peers: Peers, has_executor: bool) -> Collectives:
    return SharedCollectives(peers, peers.boards) if peers.boards else Collectives(peers, has_executor)

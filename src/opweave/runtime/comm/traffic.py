"""Times the kinds of traffic that training makes. Every rank calls each method, and all get its result."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from opweave.runtime.comm.peers import Peers, Work

MESSAGE_BYTES = 2**16
_MOST_MESSAGES = 64
_FIRST_TAG = 10
_MATRIX_SIZE = 256
BUCKET_SHARES = (1 / 16, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


class Flow(NamedTuple):
    sender: int
    receiver: int
    size_bytes: int
    is_bulk: bool = False  # Each of the two groups has its own connection between a pair of ranks.


class Timing(NamedTuple):
    clock_s: float  # Of the rank that took longest.
    processor_s: list[float]  # By rank.


class Traffic:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._matrix = torch.ones(_MATRIX_SIZE, _MATRIX_SIZE, dtype=torch.float32, device="cpu")

    def timed(self, work: Callable[[], object]) -> Timing:
        self._peers.summed([0.0])
        began, used = time.perf_counter(), time.process_time()
        work()
        times = self._peers.gathered((time.perf_counter() - began, time.process_time() - used))
        return Timing(max(clock_s for clock_s, _ in times), [used_s for _, used_s in times])

    def round_trip_s(self, one: int, other: int, trips: int) -> float:
        peers, ball = self._peers, _zeros(8)

        def play() -> None:
            for sender, receiver in [(one, other), (other, one)] * trips:
                if peers.rank == sender:
                    peers.wait(peers.start_send(ball, receiver, _FIRST_TAG))
                elif peers.rank == receiver:
                    peers.wait(peers.start_receive(ball, sender, _FIRST_TAG))

        return self.timed(play).clock_s / trips

    def streams(self, flows: Sequence[Flow], message_bytes: int = 0) -> Timing:
        """All at once."""
        peers = self._peers
        own = [
            (
                flow,
                _zeros(flow.size_bytes).split(message_bytes or max(MESSAGE_BYTES, flow.size_bytes // _MOST_MESSAGES)),
            )
            for flow in flows
            if peers.rank in (flow.sender, flow.receiver)
        ]

        def carry() -> None:
            works: list[Work] = []
            with peers.communicating():
                for flow, messages in sorted(own, key=lambda pair: pair[0].sender == peers.rank):
                    group = peers.bulk if flow.is_bulk else peers.control
                    start, other = (
                        (group.send, flow.receiver) if flow.sender == peers.rank else (group.recv, flow.sender)
                    )
                    works += [start([message], other, tag) for tag, message in enumerate(messages, _FIRST_TAG)]
            peers.wait(*works)

        return self.timed(carry)

    def all_reduces_s(self, group: dist.ProcessGroup | None, sizes_bytes: Sequence[int]) -> float:
        """One after another. `group` is None on the ranks outside it."""
        buckets = _buckets(group, sizes_bytes)

        def reduce() -> None:
            for bucket in buckets:
                self._peers.wait(*self._start(group, [bucket]))

        return self.timed(reduce).clock_s

    def lost_s(self, group: dist.ProcessGroup | None, sizes_bytes: Sequence[int], idle_s: float) -> float:
        """The computing time that those all-reduces take from a rank, against its pace before and after."""
        buckets, lost_s = _buckets(group, sizes_bytes), 0.0
        self._peers.summed([0.0])
        if group:
            before_s, began, products = self.product_s(idle_s), time.perf_counter(), 0
            works = self._start(group, buckets)
            while not all(work.is_completed() for work in works):
                self._multiply()
                products += 1
            self._peers.wait(*works)
            busy_s = time.perf_counter() - began
            lost_s = busy_s - products * (before_s + self.product_s(idle_s)) / 2
        total_s, members = self._peers.summed([lost_s, 1.0 if group else 0.0])
        return total_s / members

    def product_s(self, duration_s: float) -> float:
        """Of this rank alone."""
        return mean_time_s(self._multiply, duration_s)

    def _multiply(self) -> None:
        torch.mm(self._matrix, self._matrix)

    def _start(self, group: dist.ProcessGroup | None, buckets: Sequence[torch.Tensor]) -> list[Work]:
        with self._peers.communicating():
            return [group.allreduce([bucket]) for bucket in buckets] if group else []


def mean_time_s(work: Callable[[], object], duration_s: float) -> float:
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < duration_s:
        work()
        count += 1
    return (time.perf_counter() - began) / count


def _zeros(size_bytes: int) -> torch.Tensor:
    return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu")


def _buckets(group: dist.ProcessGroup | None, sizes_bytes: Sequence[int]) -> list[torch.Tensor]:
    return [_zeros(size_bytes // 4 * 4).view(torch.float32) for size_bytes in sizes_bytes] if group else []

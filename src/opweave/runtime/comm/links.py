"""Measures what communication costs. Every rank takes part, and all get the same figures."""

import os
import time
from collections.abc import Callable, Sequence
from statistics import median, quantiles

import torch

from opweave.core.cluster import Link
from opweave.runtime.comm.collectives import Collectives
from opweave.runtime.comm.peers import Peers

_SMALL, _LEAST_LARGE, _MOST_LARGE = 2**8, 2**18, 2**22  # Bytes.
_REPEATS = 3
_TRANSFER_REPEATS = 16
_TAG = 2


def measure_all_reduce(collectives: Collectives, typical_bytes: int, threads: int) -> tuple[Link, Link]:
    """Its time on the clock, and the time that it takes from computing: none if this host has cores to spare."""
    peers = collectives.peers

    def all_reduce(tensor: torch.Tensor) -> None:
        collectives.begin_round()
        space = collectives.space(tensor, len(tensor))
        collectives.start_sum(space.zero_())()

    clock, processor = _measure(peers, all_reduce, typical_bytes, _REPEATS, median)
    if peers.boards:  # The rank does the sum itself.
        return Link(), clock
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    crowded = cores <= threads * int(os.environ.get("LOCAL_WORLD_SIZE", peers.size))
    return clock, processor if crowded else Link()


def measure_transfer(peers: Peers, typical_bytes: int) -> Link:
    """Each rank sends to the next, all at once.

    A rank that waits for its core loses a whole time slice, which is not the link's doing; so the quick tries count.
    """
    if not peers.others:
        return Link()

    def pass_on(tensor: torch.Tensor) -> None:
        receiving = peers.start_receive(torch.empty_like(tensor), (peers.rank - 1) % peers.size, _TAG)
        peers.wait(peers.start_send(tensor, (peers.rank + 1) % peers.size, _TAG), receiving)

    return _measure(peers, pass_on, typical_bytes, _TRANSFER_REPEATS, lambda times: quantiles(times)[0])[0]


def _measure(
    peers: Peers,
    exchange: Callable[[torch.Tensor], None],
    typical_bytes: int,
    repeats: int,
    typical: Callable[[Sequence[float]], float],
) -> tuple[Link, Link]:
    large = min(max(typical_bytes, _LEAST_LARGE), _MOST_LARGE)
    times: list[float] = []
    for size_bytes in (_SMALL, large):
        tensor, samples = torch.zeros(size_bytes // 4, dtype=torch.float32, device="cpu"), []
        for _ in range(1 + repeats):
            began, used = time.perf_counter(), time.process_time()
            exchange(tensor)
            samples.append((time.perf_counter() - began, time.process_time() - used))
        times += map(typical, zip(*samples[1:], strict=True))
    small_s, small_used_s, large_s, large_used_s = (total / peers.size for total in peers.summed(times))

    def link(small_s: float, large_s: float) -> Link:
        return Link(large / max(large_s - small_s, large_s / 4, 1e-9), min(small_s, large_s))

    return link(small_s, large_s), link(small_used_s, large_used_s)

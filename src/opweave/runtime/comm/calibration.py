"""Measures what training's traffic costs: between hosts, inside one, and in computing time.

Each kind of traffic is timed in several rounds that take turns, so that a passing disturbance spoils none wholly.
"""

import math
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import mean, median, stdev

import torch

from opweave.core.errors import OpweaveError
from opweave.formats.calibration import Calibration
from opweave.machine.cores import allowance
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.traffic import BUCKET_SHARES, MESSAGE_BYTES, Flow, Traffic, mean_time_s

_TIMEOUT_S = 300
_ROUNDS = 4
_PINGS, _SMALL_MESSAGES, _SMALL_BYTES = 20, 200, 256
_STREAM_S = 0.8  # Long enough for TCP to reach its rate, and for a shaper's burst not to count.
_MOST_BYTES = 2**27
_COMPUTING_S, _COMPUTING_TURNS = 0.1, 4
_COPIED_FLOATS = 2**22
_MOST_PEERS = 8


def measure_calibration(stream_s: float = _STREAM_S) -> Calibration | None:
    """Every rank calls it. The first gets the result."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        raise OpweaveError(
            "Measuring needs two ranks, best on two hosts: torchrun --nnodes 2 ... -m opweave calibrate --output FILE. "
            "Or fit past runs with --from CSV."
        )
    peers = Peers(_TIMEOUT_S, on_cuda=False)
    calibration = _Survey(peers, stream_s).calibration()
    peers.close()
    return None if peers.rank else calibration


class _Survey:
    def __init__(self, peers: Peers, stream_s: float) -> None:
        self._peers, self._traffic, self._stream_s = peers, Traffic(peers), stream_s
        by_host: dict[object, list[int]] = defaultdict(list)
        for rank, host in enumerate(peers.gathered((socket.gethostname(), os.environ.get("GROUP_RANK")))):
            by_host[host].append(rank)
        self._hosts = len(by_host)
        self._neighbours = max(by_host.values(), key=len)  # On one host.
        ends = [ranks[0] for ranks in by_host.values()] if self._hosts > 1 else self._neighbours
        self._ends = ends[:_MOST_PEERS]  # Of the links that are measured.
        self._first, self._second = ends[:2]
        self._pair = peers.subgroup(self._ends[:2], _TIMEOUT_S)
        self._ring = peers.subgroup(self._ends, _TIMEOUT_S)
        self._size_bytes = self._long_stream_bytes(self._first, self._second)

    def calibration(self) -> Calibration:
        probes: dict[str, Callable[[], float]] = {
            "latency_s": lambda: self._traffic.round_trip_s(self._first, self._second, trips=_PINGS) / 2,
            "ring_latency_s": self._turn_s,
            "receive_s_per_message": self._message_s,
            "receive_s_per_byte": self._receiving_s_per_byte,
            "lost_s_per_byte": self._lost_s_per_byte,
            "bandwidth_bytes_per_s": lambda: self._bytes_per_s([Flow(self._first, self._second, self._size_bytes)]),
            "pair_bandwidth_bytes_per_s": self._pair_bytes_per_s,
            "ring_bandwidth_bytes_per_s": self._ring_bytes_per_s,
            "fan_in_bandwidth_bytes_per_s": lambda: self._bytes_per_s(self._pushes()),
            "server_bandwidth_bytes_per_s": lambda: self._bytes_per_s(self._pushes() + self._pulls()),
            "copy_bytes_per_s": self._copy_bytes_per_s,
        }
        if len(self._neighbours) > 1:
            one, other = self._neighbours[:2]
            size_bytes = self._long_stream_bytes(one, other)
            there, back = Flow(one, other, size_bytes), Flow(other, one, size_bytes)
            probes["host_bandwidth_bytes_per_s"] = lambda: size_bytes / self._traffic.streams([there, back]).clock_s
            probes["crowding"] = self._crowding
        samples: dict[str, list[float]] = defaultdict(list)
        for _ in range(_ROUNDS):
            for field, probe in probes.items():
                samples[field].append(probe())
        found = {field: max(median(values), 0.0) for field, values in samples.items()}
        spreads = [stdev(values) / mean(values) for field, values in samples.items() if "bandwidth" in field]
        return Calibration(
            **found,  # type: ignore[arg-type]
            has_trees=False,
            hosts=self._hosts,
            cores_per_host=self._cores(),
            error=math.sqrt(mean(spread**2 for spread in spreads)),
            notes=self._notes(),
        )

    def _notes(self) -> list[str]:
        notes = [f"Measured with gloo, among {self._peers.size} ranks."]
        if self._hosts == 1:
            notes.append("All were on one host, so this describes that host and not a network.")
        elif len(self._neighbours) == 1:
            notes.append("No host had two ranks, so what they cost each other is unknown.")
        return notes

    def _cores(self) -> int:
        return self._peers.gathered(allowance().cores)[self._neighbours[0]]

    def _long_stream_bytes(self, sender: int, receiver: int) -> int:
        size_bytes = MESSAGE_BYTES
        while size_bytes < _MOST_BYTES:
            clock_s = self._traffic.streams([Flow(sender, receiver, size_bytes)]).clock_s
            if clock_s > self._stream_s / 3:
                return max(min(round(size_bytes * self._stream_s / clock_s), _MOST_BYTES), MESSAGE_BYTES)
            size_bytes *= 2
        return size_bytes

    def _bytes_per_s(self, flows: Sequence[Flow]) -> float:
        return self._size_bytes / self._traffic.streams(flows).clock_s

    def _pushes(self) -> list[Flow]:
        server, *workers = self._ends
        return [Flow(worker, server, self._size_bytes // len(workers), is_bulk=True) for worker in workers]

    def _pulls(self) -> list[Flow]:
        """On other connections than the pushes, whose data therefore cannot carry the acknowledgements."""
        return [Flow(push.receiver, push.sender, push.size_bytes) for push in self._pushes()]

    def _buckets_bytes(self, members: int) -> list[int]:
        """With which each link carries one long stream."""
        return [round(share * self._size_bytes * members / (2 * members - 2)) for share in BUCKET_SHARES]

    def _pair_bytes_per_s(self) -> float:
        return self._size_bytes / self._traffic.all_reduces_s(self._pair, self._buckets_bytes(2))

    def _ring_bytes_per_s(self) -> float:
        if len(self._ends) == 2:
            return self._bytes_per_s(self._pushes() + self._pulls())
        return self._size_bytes / self._traffic.all_reduces_s(self._ring, self._buckets_bytes(len(self._ends)))

    def _turn_s(self) -> float:
        return self._traffic.all_reduces_s(self._ring, [_SMALL_BYTES] * _PINGS) / _PINGS / (2 * len(self._ends) - 2)

    def _message_s(self) -> float:
        flow = Flow(self._first, self._second, _SMALL_MESSAGES * _SMALL_BYTES)
        return self._traffic.streams([flow], _SMALL_BYTES).processor_s[flow.receiver] / _SMALL_MESSAGES

    def _receiving_s_per_byte(self) -> float:
        flow = Flow(self._first, self._second, self._size_bytes // 4)
        return self._traffic.streams([flow], 4 * MESSAGE_BYTES).processor_s[flow.receiver] / flow.size_bytes

    def _lost_s_per_byte(self) -> float:
        return self._traffic.lost_s(self._pair, self._buckets_bytes(2), self._stream_s / 4) / self._size_bytes

    def _among(self, ranks: Sequence[int], measure: Callable[[], float]) -> float:
        """The mean of those ranks, which measure at once and on one thread each."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        self._peers.summed([0.0])
        own = measure() if self._peers.rank in ranks else 0.0
        torch.set_num_threads(threads)
        return self._peers.summed([own])[0] / len(ranks)

    def _copy_bytes_per_s(self) -> float:
        def measure() -> float:
            parts = torch.ones(3, _COPIED_FLOATS, dtype=torch.float32, device="cpu")
            return parts.nbytes / mean_time_s(lambda: torch.add(parts[0], parts[1], out=parts[2]), _COMPUTING_S)

        return self._among(self._neighbours[: self._cores()], measure)

    def _crowding(self) -> float:
        ranks = self._neighbours[: self._cores()]
        if len(ranks) == 1:
            return 0.0
        ratios = []
        for _ in range(_COMPUTING_TURNS):
            alone_s = self._among(ranks[:1], lambda: self._traffic.product_s(_COMPUTING_S))
            ratios.append(self._among(ranks, lambda: self._traffic.product_s(_COMPUTING_S)) / alone_s)
        return (median(ratios) - 1) / (len(ranks) - 1)

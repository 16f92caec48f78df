"""Measures the link from the first rank to the last, and what receiving takes of the last one's processor."""

import os
import socket
import time
from statistics import median

import torch

from opweave.core.errors import OpweaveError
from opweave.formats.calibration import Calibration
from opweave.runtime.comm.peers import Peers

_TIMEOUT_S = 300
_PINGS, _SMALL_MESSAGES, _REPEATS = 50, 200, 3
_LEAST_STREAM_S = 0.4  # Long enough for TCP to reach its rate, and for a shaper's burst not to count.
_MESSAGE_BYTES, _MOST_MESSAGES = 2**18, 2**11
_ANSWER_TAG, _FIRST_TAG = 10, 11


def measure_calibration() -> Calibration | None:
    """Every rank calls it. The first gets the result."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        raise OpweaveError(
            "Measuring needs two ranks, best on two hosts: torchrun --nnodes 2 ... -m opweave calibrate --output FILE. "
            "Or fit past runs with --from CSV."
        )
    peers = Peers(_TIMEOUT_S, on_cuda=False)
    hosts = peers.gathered((socket.gethostname(), os.environ.get("GROUP_RANK")))
    calibration = _Pair(peers).measure() if peers.rank in (0, peers.size - 1) else None
    peers.close()
    if calibration is None or peers.rank:
        return None
    calibration.notes.append(f"Measured with gloo, from rank 0 to rank {peers.size - 1}.")
    if hosts[0] == hosts[-1]:
        calibration.notes.append("Both were on one host, so this describes its loopback and not a network.")
    return calibration


class _Pair:
    def __init__(self, peers: Peers) -> None:
        self._peers, self._other = peers, peers.size - 1 - peers.rank

    def measure(self) -> Calibration:
        round_trip_s = median(self._stream(1, 8)[0] for _ in range(_PINGS))
        per_message_s = median(self._stream(_SMALL_MESSAGES, 8)[1] for _ in range(_REPEATS)) / _SMALL_MESSAGES
        count = 1
        while self._stream(count, _MESSAGE_BYTES)[0] < _LEAST_STREAM_S and count < _MOST_MESSAGES:
            count *= 2
        streams = [self._stream(count, _MESSAGE_BYTES) for _ in range(_REPEATS)]
        clock_s, used_s = map(median, zip(*streams, strict=True))
        size_bytes = count * _MESSAGE_BYTES
        return Calibration(
            bandwidth_bytes_per_s=size_bytes / max(clock_s - round_trip_s, clock_s / 2),
            latency_s=round_trip_s / 2,
            receive_s_per_byte=max(used_s - count * per_message_s, 0.0) / size_bytes,
            receive_s_per_message=per_message_s,
        )

    def _stream(self, count: int, size_bytes: int) -> tuple[float, float]:
        """The sender's time, a round trip included, and the receiver's processor time. Both ranks get both."""
        peers, other = self._peers, self._other
        messages, figures = torch.zeros(count, size_bytes, dtype=torch.uint8), torch.zeros(2, dtype=torch.float64)
        if peers.rank:
            used = time.process_time()
            arrivals = [peers.start_receive(message, other, _FIRST_TAG + tag) for tag, message in enumerate(messages)]
            peers.wait(peers.start_send(figures, other, _ANSWER_TAG), *arrivals)
            figures[1] = time.process_time() - used
            peers.wait(peers.start_send(figures, other, _ANSWER_TAG))
            peers.wait(peers.start_receive(figures, other, _ANSWER_TAG))
        else:
            peers.wait(peers.start_receive(figures, other, _ANSWER_TAG))
            began = time.perf_counter()
            answer = peers.start_receive(figures, other, _ANSWER_TAG)
            peers.wait(
                *[peers.start_send(message, other, _FIRST_TAG + tag) for tag, message in enumerate(messages)], answer
            )
            figures[0] = time.perf_counter() - began
            peers.wait(peers.start_send(figures, other, _ANSWER_TAG))
        return float(figures[0]), float(figures[1])

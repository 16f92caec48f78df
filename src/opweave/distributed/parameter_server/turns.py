"""Workers take turns to pull, as fast as the server's link carries them.

Pulls that overlap all end late, and their workers then push together too, while the link idles the other way. So each
pull starts when the one before should have left. The link's rate is measured at the start, and raised whenever training
shows that it can do more; a worker that stalls holds up nobody.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Sequence

import torch

from opweave.runtime.comm.channel import Channel, ChannelDownError

_LEAST_PROBE_BYTES, _MOST_PROBE_BYTES, _PROBES = 2**21, 2**27, 2
_HEADROOM = 1.03


def probe_rate(channels: Sequence[Channel], serving: bool, share_bytes: int, workers: int) -> float:
    """All servers send to all workers at once. Returns a server's bytes a second."""
    size_bytes = min(max(share_bytes, _LEAST_PROBE_BYTES), _MOST_PROBE_BYTES) // workers + 1
    best_s = float("inf")
    for _ in range(_PROBES):
        if not serving:
            arrivals = [channel.start_receive(torch.empty(size_bytes, dtype=torch.uint8), 0) for channel in channels]
            for channel in channels:
                channel.send(None)
            for channel, arrival in zip(channels, arrivals, strict=True):
                channel.wait(arrival)
                channel.send(None)
        else:
            payload = torch.zeros(size_bytes, dtype=torch.uint8)
            for channel in channels:
                channel.receive()
            began = time.perf_counter()
            for channel in channels:
                channel.send_tensor(payload, 0)
            for channel in channels:
                channel.receive()
            best_s = min(best_s, time.perf_counter() - began)
        for channel in channels:
            channel.finish_sending()
    return size_bytes * workers / best_s


class Turns:
    def __init__(self, bytes_per_s: float, workers: int) -> None:
        self._bytes_per_s, self._free_at = bytes_per_s, 0.0
        self._finished: deque[tuple[float, int]] = deque(maxlen=4 * workers)
        self._lock = threading.Lock()

    def wait_for_turn(self, size_bytes: int) -> None:
        with self._lock:
            now = time.perf_counter()
            start = max(now, self._free_at)
            self._free_at = start + size_bytes / self._bytes_per_s
        if start > now:
            time.sleep(start - now)

    def note_delivered(self, size_bytes: int, seconds: float) -> None:
        with self._lock:
            self._bytes_per_s = max(self._bytes_per_s, size_bytes / max(seconds, 1e-6))

    def note_finished(self, size_bytes: int) -> None:
        """A worker has pushed the step for which it pulled this much."""
        with self._lock:
            self._finished.append((now := time.perf_counter(), size_bytes))
            if len(self._finished) == self._finished.maxlen:
                since, _ = self._finished.popleft()
                achieved = sum(size for _, size in self._finished) / (now - since)
                self._bytes_per_s = max(self._bytes_per_s, _HEADROOM * achieved)
                self._finished.clear()


class PullTimer:
    """A worker's thread is busy computing when a pull ends, so another one watches for that."""

    def __init__(self, channels: Sequence[Channel], end_number: int, asked_at: float) -> None:
        self.took_s: list[float | None] = [None] * len(channels)  # By server.
        ends = [channel.start_receive(torch.zeros(1), end_number) for channel in channels]

        def watch() -> None:
            with contextlib.suppress(ChannelDownError):
                for server, (channel, end) in enumerate(zip(channels, ends, strict=True)):
                    channel.wait(end)
                    self.took_s[server] = time.perf_counter() - asked_at

        threading.Thread(target=watch, daemon=True).start()

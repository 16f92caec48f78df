"""A step's own CUDA streams, whose cuBLAS workspaces keep their addresses for as long as the process runs.

PyTorch caches a workspace for each stream, and a CUDA graph keeps its address. Inductor frees every workspace when it
captures, and destroying a graph frees that of the stream on which its capture began (pytorch#193402). Ours come from a
pool that is never released and holds nothing else, so freeing them is harmless, and we never free anybody else's.
"""

import weakref
from collections import defaultdict

import torch

# PyTorch hands out the same 32 streams of each priority in turn, and other code seldom asks for these.
_HIGH, _LOW = -3, -2


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self.workers = [torch.cuda.Stream(device, priority=priority) for priority in (_HIGH, _LOW)]
        self.origin = torch.cuda.Stream(device, priority=_HIGH)  # Captures begin here. It runs no operator.

    def ensure_workspaces(self) -> None:
        """Call it before the workers run operators, outside a capture."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._device.index, self._pool)
        try:
            for stream in self.workers:
                with torch.cuda.stream(stream):
                    _multiply(self._device)
        finally:
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)


_idle: defaultdict[torch.device, list[Streams]] = defaultdict(list)


def lend_streams(device: torch.device, borrower: object) -> Streams:
    """They serve another step once the borrower is gone, so a sweep does not pile up workspaces."""
    try:
        streams = _idle[device].pop()
    except IndexError:
        streams = Streams(device)
    weakref.finalize(borrower, _idle[device].append, streams)
    return streams


def _multiply(device: torch.device) -> None:
    """A product with a bias goes to cuBLASLt, which may have a workspace of its own."""
    matrix = torch.empty(8, 8, dtype=torch.float32, device=device)
    torch.addmm(matrix[0], matrix, matrix @ matrix)

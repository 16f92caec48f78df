"""The part of `torch.cuda` that `runtime/cuda/` calls, with CUDA's rules for captures. It runs no kernels."""

import collections
import contextlib
import itertools
import math
from types import SimpleNamespace

import torch

from opweave.runtime.cuda import streams


class MockCuda:
    def __init__(self, monkeypatch):
        self.capture = None  # The graph that is being captured.
        self.workspaces = {}  # cuBLAS's, by stream. Each names the private pool that it is in, if any.
        self.held_pools, self.open_pools = set(), []  # Allocations go to the last open one.
        self.reserved_bytes, self.total_bytes = 0, math.inf
        self.generator, self.can_draw = torch.Generator(), True
        self.is_busy, self.failed_captures, self.sync_debug_mode = False, 0, "default"
        self._current, self._empty = Stream(self), torch.empty
        replaced = {
            "Stream": lambda device, priority: Stream(self),
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda enable_timing: SimpleNamespace(record=_nothing, synchronize=_nothing, elapsed_time=_2_ms),
            "current_stream": lambda device: self._current,
            "stream": self.using,
            "device": lambda device: contextlib.nullcontext(),
            "synchronize": lambda device: self.wait_for_gpu(),
            "_sleep": lambda cycles: setattr(self, "is_busy", True),
            "empty_cache": _nothing,
            "memory_reserved": lambda device: self.reserved_bytes,
            "graph_pool_handle": itertools.count(1).__next__,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
            "get_rng_state": lambda device: self.generator.get_state(),
            "set_rng_state": lambda state, device: self.generator.set_state(state),
            "default_generators": [self.generator],
        }
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value)
        private = {
            "_cuda_clearCublasWorkspaces": self.workspaces.clear,
            "_cuda_beginAllocateCurrentThreadToPool": lambda device, pool: self.open_pool(pool),
            "_cuda_endAllocateToPool": lambda device, pool: self.open_pools.remove(pool),
            "_cuda_releasePool": lambda device, pool: self.held_pools.remove(pool),
        }
        for name, value in private.items():
            monkeypatch.setattr(torch._C, name, value, raising=False)
        monkeypatch.setattr(torch, "empty", self._allocate)
        monkeypatch.setattr(streams, "_multiply", lambda device: self.multiply())
        monkeypatch.setattr(streams, "_idle", collections.defaultdict(list))

    def open_pool(self, pool):
        self.held_pools.add(pool)
        self.open_pools.append(pool)

    def multiply(self):
        """A matrix product on the current stream."""
        pool = self.open_pools[-1] if self.open_pools else None
        workspace = self.workspaces.setdefault(self._current, SimpleNamespace(pool=pool))
        if self.capture:
            assert self._current in self.capture.streams, "this kernel would run now, and not in the graph"
            self.capture.used.append(workspace)
            self.capture.unjoined.add(self._current)

    def wait_for_gpu(self):
        """As `item()` does."""
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.capture:
            self.capture.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        self.is_busy = False

    @contextlib.contextmanager
    def using(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def _allocate(self, *sizes, device=None, **options):
        if device is None or torch.device(device).type != "cuda":
            return self._empty(*sizes, device=device, **options)
        if self.reserved_bytes + math.prod(sizes) > self.total_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self._empty(*sizes, device="meta", **options)


class Stream:
    def __init__(self, cuda):
        self._cuda = cuda

    def record_event(self):
        return self

    def query(self):
        return not self._cuda.is_busy

    def wait_event(self, other):
        if not (graph := self._cuda.capture):
            return
        if graph.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        if other in graph.streams:
            graph.streams.add(self)
            graph.unjoined = (graph.unjoined | {self}) - {other}
        elif self in graph.streams:
            raise RuntimeError("dependency created on uncaptured work in another stream")

    wait_stream = wait_event


class Graph:
    """A capture that fails leaves its pool open and the generator unable to draw, as in torch 2.11."""

    def __init__(self, cuda):
        self._cuda, self.used, self.unjoined, self.is_spoilt, self._has_ended = cuda, [], set(), False, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self._cuda
        self._origin, self._pool = cuda._current, pool or torch.cuda.graph_pool_handle()
        cuda.capture, cuda.can_draw, self.streams = self, False, {self._origin}
        cuda.open_pool(self._pool)

    def capture_end(self):
        cuda = self._cuda
        cuda.capture = None
        if self.is_spoilt or self.unjoined - {self._origin}:
            cuda.failed_captures += 1
            raise RuntimeError("the capture was invalidated, or has unjoined work")
        cuda.open_pools.remove(self._pool)
        cuda.can_draw = self._has_ended = True

    def replay(self):
        for workspace in self.used:
            is_cached = any(workspace is known for known in self._cuda.workspaces.values())
            assert is_cached or workspace.pool in self._cuda.held_pools, "an illegal memory access was encountered"

    def reset(self):
        if self._has_ended:
            self._cuda.workspaces.pop(self._origin, None)
            self._cuda.held_pools.discard(self._pool)

    __del__ = reset


def _nothing(*_):
    pass


def _2_ms(_):
    return 2.0

"""The part of `torch.cuda` that `runtime/cuda/device.py` calls, with CUDA's rules for captures. It runs no kernels."""

import contextlib
from types import SimpleNamespace

import torch


class MockCuda:
    def __init__(self, monkeypatch):
        self.capture = None  # The graph that is being captured.
        self.workspaces = {}  # cuBLAS's, by stream. Each names the graph whose pool it is in, if any.
        self.leaked_pools = 0
        self.generator = torch.Generator()
        self._current = Stream(self)
        replaced = {
            "Stream": lambda device, priority: Stream(self),
            "CUDAGraph": lambda: Graph(self),
            "Event": lambda enable_timing: SimpleNamespace(record=_nothing, synchronize=_nothing, elapsed_time=_2_ms),
            "current_stream": lambda device: self._current,
            "stream": self._using,
            "device": lambda device: contextlib.nullcontext(),
            "synchronize": self._synchronize,
            "empty_cache": _nothing,
            "get_sync_debug_mode": _nothing,
            "set_sync_debug_mode": _nothing,
            "get_rng_state": lambda device: self.generator.get_state(),
            "set_rng_state": lambda state, device: self.generator.set_state(state),
            "default_generators": [
                SimpleNamespace(
                    clone_state=_nothing, graphsafe_set_state=_nothing, manual_seed=self.generator.manual_seed
                )
            ],
        }
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.workspaces.clear, raising=False)

    def multiply(self):
        """A matrix product on the current stream."""
        workspace = self.workspaces.setdefault(self._current, SimpleNamespace(pool=self.capture))
        if self.capture:
            assert self._current in self.capture.streams, "this kernel would run now, and not in the graph"
            self.capture.used.append(workspace)
            self.capture.unjoined.add(self._current)

    @contextlib.contextmanager
    def _using(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def _synchronize(self, device):
        if self.capture:
            raise RuntimeError("operation not permitted when stream is capturing")


class Stream:
    def __init__(self, cuda):
        self._cuda = cuda

    def record_event(self):
        return self

    def wait_event(self, other):
        if not (graph := self._cuda.capture):
            return
        if other in graph.streams:
            graph.streams.add(self)
            graph.unjoined = (graph.unjoined | {self}) - {other}
        elif self in graph.streams:
            raise RuntimeError("dependency created on uncaptured work in another stream")

    wait_stream = wait_event


class Graph:
    def __init__(self, cuda):
        self._cuda, self.used, self.unjoined = cuda, [], set()

    def capture_begin(self, capture_error_mode):
        self._origin = self._cuda._current
        self._cuda.capture, self.streams = self, {self._origin}

    def capture_end(self):
        self._cuda.capture = None
        if self.unjoined - {self._origin}:
            self._cuda.leaked_pools += 1
            raise RuntimeError("capturing stream has unjoined work")

    def replay(self):
        for workspace in self.used:
            is_cached = any(workspace is known for known in self._cuda.workspaces.values())
            assert workspace.pool is self or is_cached, "an illegal memory access was encountered"

    def reset(self):
        self._cuda.workspaces.pop(self._origin, None)


def _nothing(*_):
    pass


def _2_ms(_):
    return 2.0

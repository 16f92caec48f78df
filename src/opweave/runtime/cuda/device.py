"""Runs work on two streams, and captures it in CUDA graphs.

It relies on these properties of PyTorch:
- The allocator hands a freed block only to later requests of the stream that it was taken on.
- A stream that waits for an event of a capturing stream joins the capture, and its pool.
- A graph's random kernels take offsets in launch order, from the generator's state at each replay.
- cuBLAS and cuDNN set themselves up on first use of a stream, which a capture must not contain.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from opweave.core.streams import MAIN
from opweave.runtime.cuda.streams import lend_streams

Result = TypeVar("Result")
_TIMED_REPLAYS = 3
_BUSY_CYCLES = (2**20, 2**22, 2**24, 2**26, 2**28)  # From about 0.5 ms to 150 ms.
_ROOM_FOR_EAGER = 1.25  # Times a graph's pool.
_failed_graphs: list[torch.cuda.CUDAGraph] = []  # The allocator of pinned memory may still point to them.


class CaptureError(Exception):
    """The work can run on streams, but not in a CUDA graph."""


def gpu_of(tensors: Iterable[torch.Tensor]) -> "Gpu | None":
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    return None if device is None else Gpu(device)


def kernel_settings() -> Hashable:
    """A CUDA graph keeps the kernels that these chose. The older flags for TF32 set the newer ones too."""
    backends = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return (
        *precisions,
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.matmul.allow_fp16_accumulation,
        backends.cudnn.benchmark,
        backends.cudnn.enabled,
        backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lent = lend_streams(device, self)
        self._streams = self._lent.workers
        self._largest_pool_bytes = 0

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Both streams follow the caller's, and the caller's stream then follows both."""
        caller, main = torch.cuda.current_stream(self.device), self._streams[MAIN]
        if caller == main:
            yield
            return
        for stream in self._streams:
            stream.wait_stream(caller)
        try:
            self._lent.ensure_workspaces()
            with torch.cuda.stream(main):
                yield
        finally:
            for stream in self._streams:
                caller.wait_stream(stream)

    def submit(self, stream: int, work: Callable[[], None]) -> None:
        with torch.cuda.stream(self._streams[stream]) if stream != MAIN else contextlib.nullcontext():
            work()

    def free(self, stream: int, release: Callable[[], torch.Tensor]) -> None:
        release()

    def record(self, stream: int) -> Any:
        return self._streams[stream].record_event()

    def wait(self, stream: int, event: Any) -> None:
        self._streams[stream].wait_event(event)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def random_state(self) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: torch.Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def capture(self, work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        """Returns the result, which each replay fills anew, and the replay. It also runs the work once."""
        work()
        self.synchronize()
        torch.cuda.empty_cache()  # The graph has a pool of its own, and cannot use what earlier runs left.
        before_bytes = torch.cuda.memory_reserved(self.device)
        captured = self._captured(work)
        self._require_room_beside(torch.cuda.memory_reserved(self.device) - before_bytes)
        return captured

    def _require_room_beside(self, pool_bytes: int) -> None:
        """A pool is held between calls, while validation, another shape or the race's eager turn needs as much."""
        largest_bytes = max(self._largest_pool_bytes, pool_bytes)
        try:
            torch.empty(int(_ROOM_FOR_EAGER * largest_bytes), dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            raise CaptureError(
                f"it would hold {pool_bytes >> 20} MiB between calls, and leave too little for an eager step"
            ) from None
        torch.cuda.empty_cache()
        self._largest_pool_bytes = largest_bytes

    def _captured(self, work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        try:
            with self._capturing(graph):
                result = work()
        except RuntimeError as error:
            raise CaptureError(str(error).partition("\n")[0]) from error

        def replay() -> None:
            with torch.cuda.device(self.device):
                graph.replay()

        return result, replay

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """A capture cannot end while a stream is forked, and would then keep its pool. So even an error joins them."""
        origin, pool = self._lent.origin, torch.cuda.graph_pool_handle()
        with torch.cuda.stream(origin):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # A loader's thread may pin memory meanwhile.
            try:
                for stream in self._streams:
                    stream.wait_stream(origin)
                with torch.cuda.stream(self._streams[MAIN]):
                    yield
            finally:
                with contextlib.suppress(RuntimeError):  # If CUDA has given the capture up, ending it says so too.
                    for stream in self._streams:
                        origin.wait_stream(stream)
                try:
                    graph.capture_end()
                except RuntimeError:
                    self._clean_up_after(graph, pool)
                    raise

    def _clean_up_after(self, failed: torch.cuda.CUDAGraph, pool: Any) -> None:
        """Some releases of torch leave the allocator and the random generator in the middle of the capture."""
        with contextlib.suppress(RuntimeError):  # The others have ended the pool, and release it with the graph.
            torch._C._cuda_endAllocateToPool(self.device.index, pool)
            torch._C._cuda_releasePool(self.device.index, pool)
        failed.reset()
        _failed_graphs.append(failed)
        graph = torch.cuda.CUDAGraph()  # Only a capture that ends well lets the generator draw again.
        graph.capture_begin(capture_error_mode="thread_local")
        torch.cuda._sleep(1)
        graph.capture_end()

    def _refuse_waiting(self, work: Callable[[], object]) -> None:
        """Work that returns while the GPU is still busy has not waited for it, which would spoil a capture.

        `set_sync_debug_mode` would tell too, but it makes every other thread's `item()` raise.
        """
        for cycles in _BUSY_CYCLES:
            with torch.cuda.device(self.device):
                torch.cuda._sleep(cycles)
            idle = torch.cuda.current_stream(self.device).record_event()
            work()
            if not idle.query():
                return
        raise CaptureError("it waits for the GPU")

    def time_s(self, work: Callable[[], object]) -> float:
        """In a graph, so that launching does not count. The work must be short enough for CUDA to queue it all."""
        work()
        self._refuse_waiting(work)
        self.synchronize()
        torch.cuda.empty_cache()  # The pools of earlier graphs cannot be freed during a capture.
        replay, stream, times_s = self._captured(work)[1], torch.cuda.current_stream(self.device), []
        for _ in range(_TIMED_REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(stream)
            replay()
            end.record(stream)
            end.synchronize()
            times_s.append(start.elapsed_time(end) / 1e3)
        return float(min(times_s))


@contextlib.contextmanager
def seeded(seed: int, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """The CPU's generator, and those of the tensors' GPUs, start from the seed. Afterwards they are as before."""
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield

"""Streams, events and graphs: all that opweave asks of CUDA.

It relies on these properties of PyTorch:
- The allocator hands a freed block only to later requests of the stream that it was taken on.
- A stream that waits for an event of a capturing stream joins the capture, and its pool.
- A graph's random kernels take offsets in launch order, from the generator's state at each replay.
- cuBLAS and cuDNN set themselves up on first use of a stream, which a capture must not contain.
- cuBLAS keeps one workspace for each stream, and destroying any graph of that stream frees it (pytorch#193402).
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from opweave.core.streams import MAIN, SIDE

Result = TypeVar("Result")
_TIMED_REPLAYS = 3


class CaptureError(Exception):
    """The work can run on streams, but not in a CUDA graph."""


def gpu_of(model: torch.nn.Module) -> "Gpu | None":
    device = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), None)
    return None if device is None else Gpu(device)


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams = [torch.cuda.Stream(device, priority=priority) for priority in (-1, 0)]

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Main follows the caller's stream, and the caller's stream then follows both."""
        caller, main = torch.cuda.current_stream(self.device), self._streams[MAIN]
        if caller == main:
            yield
            return
        main.wait_stream(caller)
        try:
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
        """Returns the result, which each replay fills anew, and the replay. It also runs the work twice."""
        work()
        self._rehearse(work)
        self.synchronize()
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.device.index]
        spare_state = generator.clone_state()
        try:
            with _own_workspaces(), self._capturing(graph):
                result = work()
        except RuntimeError as error:
            generator.graphsafe_set_state(spare_state)  # In some releases, a failed capture leaves it unable to draw.
            raise CaptureError(str(error).partition("\n")[0]) from error

        def replay() -> None:
            with torch.cuda.device(self.device):
                graph.replay()

        return result, replay

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """A capture cannot end while a stream is forked, and would then keep its pool. So even an error joins them."""
        main, side = self._streams[MAIN], self._streams[SIDE]
        torch.cuda.empty_cache()  # The graph has a pool of its own, and cannot use what earlier runs left.
        with torch.cuda.stream(main):
            graph.capture_begin(capture_error_mode="thread_local")  # A loader's thread may pin memory meanwhile.
            try:
                side.wait_stream(main)
                try:
                    yield
                finally:
                    main.wait_stream(side)
            finally:
                graph.capture_end()

    def _rehearse(self, work: Callable[[], object]) -> None:
        """A failed capture is hard to recover from, so its usual cause is looked for first."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            raise CaptureError("an operator waits for the GPU") from error
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def time_s(self, work: Callable[[], object]) -> float:
        """In a graph, so that launching does not count."""
        replay, stream, times_s = self.capture(work)[1], torch.cuda.current_stream(self.device), []
        for _ in range(_TIMED_REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(stream)
            replay()
            end.record(stream)
            end.synchronize()
            times_s.append(start.elapsed_time(end) / 1e3)
        return float(min(times_s))


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Meanwhile cuBLAS takes new ones from the graph's pool, which lasts as long as the graph.

    A stream for each graph would not do: PyTorch has 32 of each priority, and hands them out in turn.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextlib.contextmanager
def seeded(seed: int, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """The CPU's generator, and those of the tensors' GPUs, start from the seed. Afterwards they are as before."""
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield

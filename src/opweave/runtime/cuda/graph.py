"""A stream program as a CUDA graph, which reads and writes fixed addresses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from opweave.core.streams import Command
from opweave.ir.program import any_overlaps, flat_view, view_of
from opweave.runtime.autocast import without_autocast
from opweave.runtime.cuda.device import CaptureError, Gpu
from opweave.runtime.cuda.interpreter import Interpreter
from opweave.runtime.errors import InputsRefusedError

_MOST_CAPTURES = 4


class NoRoomError(Exception):
    """The GPU's memory ran out before the program began."""


@contextmanager
def undone(gpu: Gpu, tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Afterwards the tensors and the random generator are as they were.

    Yields the saved values. Whoever pops the last of them has to put it back into its tensor.
    """
    saved, random_state = [tensor.detach().clone() for tensor in tensors], gpu.random_state()
    try:
        yield saved
    finally:
        for tensor, values in zip(tensors, saved, strict=False):
            tensor.data.copy_(values)
        saved.clear()
        gpu.set_random_state(random_state)


class CudaGraphProgram:
    """Weights and whatever is written are used where they lie. Other inputs are copied in, and all results out."""

    def __init__(
        self, gpu: Gpu, interpreter: Interpreter, commands: Sequence[Command], without_graph: str | None = None
    ) -> None:
        self.without_graph = without_graph  # Why it runs on streams alone.
        self._gpu, self._interpreter, self._commands = gpu, interpreter, commands
        program = interpreter.program
        self._written, self._refs = program.written_inputs(), program.inputs
        self._versioned = [at for at in self._written if self._refs[at].buffer not in program.unversioned]
        fixed = {*self._written, *(at for at, ref in enumerate(self._refs) if ref.buffer in program.parameter_names)}
        self._fixed, self._copied = sorted(fixed), [at for at in range(len(self._refs)) if at not in fixed]
        self._addresses: list[int] | None = None
        self._written_storages: set[int] = set()
        self._captures = 0
        self._spaces: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []
        self._replay: Callable[[], None] | None = None

    def prepare(self, inputs: Sequence[torch.Tensor]) -> None:
        """Captures the graph, unless it has been for these addresses. The inputs stay as they are."""
        if (addresses := [inputs[at].data_ptr() for at in self._fixed]) != self._addresses:
            self._addresses = None
            with torch.no_grad(), without_autocast():
                self._capture(inputs)
            self._addresses = addresses
        elif any(inputs[at].untyped_storage().data_ptr() in self._written_storages for at in self._copied):
            self._refuse_overlap(inputs)

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Raises `NoRoomError` if memory runs out before anything has changed."""
        try:
            self.prepare(inputs)
            copies = [torch.empty_like(result) for result in self._results]
        except torch.OutOfMemoryError as error:
            raise NoRoomError from error
        with torch.no_grad(), without_autocast():
            if self._replay is None:
                results = self._interpreter.run(self._gpu, self._commands, inputs)
                copies = [torch.empty_like(result) for result in results]
            else:
                torch._foreach_copy_(self._spaces, [flat_view(inputs[at], self._refs[at]) for at in self._copied])
                self._replay()
                results = self._results
            torch._foreach_copy_(copies, results)
        torch.autograd.graph.increment_version([inputs[at] for at in self._versioned])
        return copies

    def _refuse_overlap(self, inputs: Sequence[torch.Tensor]) -> None:
        """The plan takes its inputs to be apart, if one of them is written."""
        written = set(self._written)
        spans = (
            (inputs[at].data_ptr(), ref.extent_bytes, at in written) for at, ref in enumerate(self._refs) if ref.numel
        )
        if any_overlaps(spans):
            raise InputsRefusedError

    def _capture(self, inputs: Sequence[torch.Tensor]) -> None:
        self._refuse_overlap(inputs)
        self._written_storages = {inputs[at].untyped_storage().data_ptr() for at in self._written}
        self._replay, self._results, self._spaces = None, [], []
        self._captures += 1
        if self._captures > _MOST_CAPTURES:
            self.without_graph = "a weight, or a tensor that it writes, keeps moving in memory"
        if self.without_graph:
            return
        self._spaces, static = [flat_view(inputs[at], self._refs[at]).clone() for at in self._copied], list(inputs)
        for at, space in zip(self._copied, self._spaces, strict=True):
            static[at] = view_of(space, self._refs[at])
        try:
            with undone(self._gpu, [inputs[at] for at in self._written]):
                self._results, self._replay = self._gpu.capture(
                    lambda: self._interpreter.run(self._gpu, self._commands, static)
                )
        except CaptureError as error:
            self.without_graph, self._spaces = str(error), []

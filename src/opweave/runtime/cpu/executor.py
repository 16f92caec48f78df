"""A program loaded into the native executor, and the plans it can run under."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opweave.capture.places import name_place
from opweave.capture.private_api import unseen_by_modes
from opweave.core.arrays import Floats
from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.tiles import TiledGraph
from opweave.core.timeline import Timeline
from opweave.core.topology import Topology
from opweave.ir.program import Program
from opweave.ir.sizes import evaluator_of
from opweave.machine.forks import call_in_children
from opweave.runtime.cpu.encode import ProgramEncoder, as_tensor
from opweave.runtime.cpu.lowered_program import LoweredProgram, is_custom
from opweave.runtime.cpu.lowering import PlanLowering
from opweave.runtime.errors import InputsRefusedError, preparing

native = torch.ops.opweave
_DONE, _REFUSED, _INTERRUPTED = range(3)


_runs: list[bool] = []  # For each run in progress: whether it has custom operators.
_unused_handles: list[int] = []
call_in_children(_runs.clear)


def custom_operator_may_be_waiting() -> bool:
    """Runs take turns, so one that such an operator starts, in its lane or in another thread, would never begin."""
    return True in _runs


def is_in_lane() -> bool:
    """Whether the caller is a custom operator that the executor runs."""
    return True in _runs and native.is_in_lane.default()


def _unload(*handles: int) -> None:
    """Unloading waits for a run to end, and the garbage collector may call this inside one, or a recording."""
    _unused_handles.extend(handles)
    while _unused_handles and not _runs:
        with unseen_by_modes():
            native.unload(_unused_handles.pop())


class _Handle:
    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, _unload, number).atexit = False


class LoadedProgram:
    def __init__(self, program: Program, kernels: list[list[Any]], first: int = 0) -> None:
        """If it is a stretch of a longer program, `first` is where it starts, and `kernels` are the longer one's."""
        self.instructions = program.instructions
        self.has_custom_operators = any(map(is_custom, self.instructions))
        self.ops = range(first, first + len(self.instructions))
        self.lowered = LoweredProgram(program, kernels[self.ops.start : self.ops.stop], first)
        encoded = ProgramEncoder(self.lowered.program, self.lowered.kernels)
        self.handle = _Handle(native.load_program(as_tensor(encoded.words), encoded.strings, encoded.constants))
        self._sizes_at = evaluator_of(encoded.sizes) if encoded.sizes else None
        self._lengths: tuple[int, ...] = ()

    def resize(self, lengths: tuple[int, ...]) -> None:
        if self._sizes_at and lengths != self._lengths:
            native.resize.default(self.handle.number, self._sizes_at(*lengths))
            self._lengths = lengths


class LoadedPlan:
    def __init__(
        self, program: LoadedProgram, graph: Graph | TiledGraph, plan: Plan, kernels: Sequence[int], topology: Topology
    ) -> None:
        tiled = graph if isinstance(graph, TiledGraph) else TiledGraph(graph, ())
        self._program = program
        self._lowering = PlanLowering(program.lowered, tiled, plan, kernels, topology)
        self._handle = _Handle(native.load_plan(program.handle.number, as_tensor(self._lowering.words())))

    def resize(self, lengths: tuple[int, ...]) -> None:
        self._program.resize(lengths)
        if self._lowering.grows_for(lengths):
            with preparing():
                native.lower_again.default(self._handle.number, as_tensor(self._lowering.words()))

    def run(self, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]:
        return self.run_piece(inputs, (), interruptible)

    def bind(
        self, state: Sequence[torch.Tensor], first_gradient: int, leaves: Sequence[tuple[int, bool, bool]]
    ) -> None:
        """For `run_bound`. `state` are the last inputs, and are held weakly.

        Each leaf has its position, whether its `.grad` is dropped first, and whether it gets the next output as that.
        """
        native.bind(self._handle.number, state, first_gradient, [int(word) for leaf in leaves for word in leaf])

    def run_bound(self, inputs: Sequence[torch.Tensor], interruptible: bool) -> list[torch.Tensor]:
        """Sets each `.grad`, and returns the other outputs. It refuses a leaf with hooks or an unexpected gradient."""
        return self._call(native.run_bound.default, inputs, interruptible)

    def take_runs_s(self) -> list[float]:
        """How long each `run_bound` took since this was last asked."""
        with unseen_by_modes():
            return native.take_runs_s.default(self._handle.number)  # type: ignore[no-any-return]

    def run_piece(
        self, inputs: Sequence[torch.Tensor], donated: Sequence[int], interruptible: bool = False
    ) -> list[torch.Tensor]:
        """The inputs at the `donated` positions are left empty."""
        return self._call(native.run.default, inputs, donated, interruptible)

    def _call(self, operator: Any, *arguments: Any) -> list[torch.Tensor]:
        has_custom_operators = self._program.has_custom_operators
        _runs.append(has_custom_operators)
        try:
            status, outputs = operator(self._handle.number, *arguments)
        except Exception as error:
            self._explain(error)
            raise
        finally:
            _runs.remove(has_custom_operators)
        if status == _REFUSED:
            raise InputsRefusedError
        if status == _INTERRUPTED:
            raise KeyboardInterrupt
        return outputs  # type: ignore[no-any-return]

    def timeline(self) -> Timeline:
        """Of the latest run."""
        start_s, end_s, lanes = native.times(self._handle.number).T.tolist()
        return Timeline(start_s, end_s, [self._lowering.lanes[int(lane)] for lane in lanes])

    def durations_s(self) -> Floats:
        """Of the latest run; far cheaper than its timeline."""
        times: Floats = native.times(self._handle.number).numpy()
        return times[:, 1] - times[:, 0]

    def _explain(self, error: Exception) -> None:
        task, updates_began = native.failure(self._handle.number)
        if task >= 0:
            remark = " The step was partly applied: some parameters have been updated and others have not."
            name_place(
                error, self._program.instructions[task].place, remark if updates_began else " No parameter was updated."
            )


def release_recycled_memory() -> None:
    _unload()
    with unseen_by_modes():
        native.trim()


@contextmanager
def in_recycled_memory() -> Iterator[None]:
    """For dry runs. In malloc's heap, Python's small objects would break up the gaps that their tensors leave."""
    before = native.set_recycling(True)
    try:
        yield
    finally:
        native.set_recycling(before)
        release_recycled_memory()

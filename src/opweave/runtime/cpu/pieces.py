"""The pieces of a program, loaded into the executor, and the values that pass between them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opweave.capture.dependencies import graph_of
from opweave.core.check import check_plan
from opweave.core.costs import Costs
from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph
from opweave.core.topology import Topology
from opweave.ir.pieces import Cut, Piece, Value, bytes_held_beside
from opweave.ir.program import Program, Ref, flat_view, view_of
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram
from opweave.runtime.errors import InputsRefusedError
from opweave.runtime.untimed import timing_may_decide
from opweave.search.request import Request

_NO_ROOM = 1  # As a limit in bytes: planners raise it to what eager's order needs.


@dataclass(frozen=True)
class ProfiledProgram:
    """A program in the variant and with the kernels that profiling chose."""

    program: Program
    graph: Graph
    kernels: Sequence[Any]  # By instruction.
    costs: Costs
    topology: Topology
    schedule: str
    memory_limit_bytes: int | None

    @property
    def seconds(self) -> list[float]:
        return self.costs.at(len(self.topology.cores))


class LoadedPieces:
    def __init__(self, tuned: ProfiledProgram, cut: Cut, own: Iterable[int], in_order: bool) -> None:
        """`own` are the pieces that run in this process; `in_order`, if each runs once, after those before it.

        Otherwise the caller's schedule has spent the memory limit, and a piece may use no more than in eager's order.
        """
        self.cut = cut
        if tuned.memory_limit_bytes is None:
            limits_bytes: Sequence[int | None] = [None] * len(cut.pieces)
        elif in_order:
            limits_bytes = [max(tuned.memory_limit_bytes - held, _NO_ROOM) for held in bytes_held_beside(cut)]
        else:
            limits_bytes = [_NO_ROOM] * len(cut.pieces)
        self.plans = {piece: _load(tuned, cut.pieces[piece], limits_bytes[piece]) for piece in own}
        self.uses = Counter(value for piece in self.plans for value in cut.pieces[piece].inputs)
        self.size = sum(len(cut.pieces[piece].instructions) for piece in self.plans)


def _load(tuned: ProfiledProgram, piece: Piece, limit_bytes: int | None) -> LoadedPlan | None:
    """Each piece is planned by itself, from the whole program's costs."""
    if not piece.instructions:
        return None
    graph = graph_of(piece.program, [1] * len(piece.instructions), gate_backward=False)
    costs = replace(tuned.costs, curves=tuple(tuned.costs.curves[number] for number in piece.instructions))
    plain = len(tuned.topology.cores) == 1 or not timing_may_decide()
    request = Request([graph], tuned.topology, "serial" if plain else tuned.schedule, limit_bytes)
    plan = request.plans(0, costs)[0]
    check_plan(graph, plan, tuned.topology, request.problem(0, costs).memory_limit_bytes)
    program = LoadedProgram(piece.program, [[tuned.kernels[number]] for number in piece.instructions])
    return LoadedPlan(program, graph, plan, [0] * len(graph.ops), tuned.topology)


class PieceValues:
    """One run of the pieces. A value is dropped once it has had its last use."""

    def __init__(self, pieces: LoadedPieces, inputs: Iterable[tuple[Ref, torch.Tensor]], held: Counter[Value]) -> None:
        """`held` counts the times that the caller will `take` each value."""
        self._pieces, self._uses_left = pieces, dict(pieces.uses)
        for value, count in held.items():
            self._uses_left[value] = self._uses_left.get(value, 0) + count
        self.values = {Value(ref.buffer): tensor for ref, tensor in inputs}
        self._lent = {*self.values, *held}  # The caller may have these very tensors.

    def run(self, number: int, copy_before_writing: bool) -> None:
        piece, plan = self._pieces.cut.pieces[number], self._pieces.plans[number]
        if plan is None:
            return
        inputs = [self.take(value) for value in piece.inputs]
        donated = [at for at, value in enumerate(piece.inputs) if value not in self._lent and value not in self.values]
        if copy_before_writing:
            for value in piece.overwritten:
                position, base = piece.inputs.index(value), self._pieces.cut.bases[value.buffer]
                inputs[position] = view_of(flat_view(inputs[position], base).clone(), base)
        try:
            self.values.update(zip(piece.outputs, plan.run_piece(inputs, donated), strict=True))
        except InputsRefusedError:
            raise OpweaveError("The step writes to a tensor that now shares memory with another input.") from None

    def take(self, value: Value) -> torch.Tensor:
        self._uses_left[value] -= 1
        return self.values[value] if self._uses_left[value] else self.values.pop(value)

    def take_output(self, ref: Ref) -> torch.Tensor:
        cut = self._pieces.cut
        tensor, base = self.take(cut.final[ref.buffer]), cut.bases[ref.buffer]
        return tensor if ref == base else view_of(flat_view(tensor, base), ref)

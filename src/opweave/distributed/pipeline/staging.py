"""Turns a capture into pieces for all ranks, and loads this rank's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from opweave.capture.errors import UncapturableError
from opweave.core.cluster import Link
from opweave.core.graph import Phase
from opweave.core.picture import Picture
from opweave.ir.pieces import Value, cut
from opweave.ir.program import Program, Ref, any_overlaps
from opweave.rewrites.uses import Uses
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import fingerprint
from opweave.runtime.cpu.pieces import LoadedPieces, ProfiledProgram

COPIES_OF_A_WEIGHT = 4  # With its gradient, and two tensors of optimizer state.
Homes = Mapping[int, Sequence[int]]  # By an input's buffer: the ranks that hold it.


class Turn(NamedTuple):
    """Pieces that run back to back for one micro-batch; then their results are sent."""

    pieces: tuple[int, ...]
    microbatch: int
    name: str
    phase: Phase


class Arrangement(NamedTuple):
    groups: list[list[int]]  # The instructions of each piece.
    ranks: list[int]  # By piece.
    parts: Sequence[range] = ()  # In a pipeline: the pieces of each stage's three kinds of action.


class Machines(NamedTuple):
    """What a program is arranged for."""

    peers: Peers
    replicas: Peers | None  # The ranks at this one's place in all pipelines.
    limit_bytes: int | None
    saves_memory: bool  # Even without a limit.
    measure: Callable[[], tuple[Link, tuple[float, ...]]]  # The link, and each rank's speed if they differ.


class Arranger(Protocol):
    planned: Picture | None

    def fitted(self, program: Program, microbatches: int) -> Program:
        """Prepares it for its cuts and the memory limit, before it is rewritten."""

    def arrange(self, profiled: ProfiledProgram, microbatches: int, homes: Homes) -> Arrangement: ...

    def turns(self, staged: Sequence["Staged"], spare_bytes: float) -> list[list[Turn]]:
        """By rank, given each micro-batch's program. If it can, it leaves that much of the memory limit unused."""

    def basis(self) -> dict[str, Any]:
        """For a checkpoint: what `resume` needs to arrive at the same arrangement."""

    def resume(self, basis: Mapping[str, Any]) -> None: ...

    def facts(self) -> dict[str, object]: ...


class SplitProgram:
    def __init__(self, profiled: ProfiledProgram, outputs: int, parts: Sequence[tuple[int, Ref]], trains: bool) -> None:
        """The program's first `outputs` go to every rank; the rest are the gradients' `parts`, as (input, part)."""
        self.profiled, self.outputs, self.parts, self.trains = profiled, outputs, parts, trains
        self.written = users_of_written_inputs(profiled.program)
        self.draws = any(instruction.ordered for instruction in profiled.program.instructions)
        self.staged: Staged | None = None
        self.arranged_for: object = None  # The holders at that time.


class Staged:
    def __init__(self, split: SplitProgram, arrangement: Arrangement, rank: int, size: int) -> None:
        profiled, outputs, parts = split.profiled, split.outputs, split.parts
        program, ranks = profiled.program, arrangement.ranks
        self.split, self.ranks, self.parts = split, ranks, arrangement.parts
        self.cut = whole = cut(program, arrangement.groups)
        own = [piece for piece, owner in enumerate(ranks) if owner == rank]
        self.pieces = LoadedPieces(profiled, whole, own, in_order=False)
        self.results = [whole.final[ref.buffer] for ref in program.outputs[:outputs]]
        self.held, seconds = Counter(self.results), profiled.seconds
        self.piece_seconds = [sum(seconds[op] for op in piece.instructions) for piece in whole.pieces]
        self.gradient_bytes = [0] * len(whole.pieces)
        self.users = {  # By input.
            position: {ranks[piece] for piece in whole.readers.get(Value(ref.buffer), ())}
            for position, ref in enumerate(program.inputs)
        }
        self.contributors: dict[int, set[int]] = {}
        self.gradients: dict[int, list[tuple[int, Ref]]] = {}  # By piece.
        for position, ref in parts:
            piece = whole.maker.get(whole.final[ref.buffer], len(ranks) - 1)
            self.contributors.setdefault(position, set()).add(ranks[piece])
            self.gradient_bytes[piece] += ref.extent_bytes
            if ranks[piece] == rank:
                self.gradients.setdefault(piece, []).append((position, ref))
                self.held[whole.final[ref.buffer]] += 1
        self.weights_bytes: list[list[int]] = [[] for _ in range(size)]  # By rank: each one that it trains.
        self.resident_bytes = [0] * size
        for position, ref in enumerate(program.inputs):
            is_trained = position in self.contributors
            for user in self.users[position]:
                self.weights_bytes[user] += [ref.extent_bytes] * is_trained
                self.resident_bytes[user] += ref.extent_bytes * (COPIES_OF_A_WEIGHT if is_trained else 1)
        self.in_parts = {
            position for position, count in Counter(position for position, _ in parts).items() if count > 1
        }
        constants = [
            arg if isinstance(arg, float) else arg.flatten()[:8].tolist()
            for instruction in program.instructions
            for arg in instruction.args
            if isinstance(arg, float | torch.Tensor)
        ]
        self.fingerprint = fingerprint([op.signature for op in profiled.graph.ops], constants, arrangement)


def users_of_written_inputs(program: Program) -> dict[int, list[int]]:
    """By position, for each input that the program changes."""
    uses = Uses(program)
    return {position: uses.users[program.inputs[position].buffer] for position in program.written_inputs()}


def on_one_rank(program: Program) -> list[list[int]]:
    """Sets of instructions that cannot be parted, as when they change one tensor in place."""
    return [*users_of_written_inputs(program).values(), *_halves_of_custom_calls(program)]


def _halves_of_custom_calls(program: Program) -> list[list[int]]:
    """The token that leads from a custom operator's forward call to its backward one means nothing on another rank."""
    uses = Uses(program)
    tokens = [item.results[0] for item in program.instructions if item.op._opname == "custom_forward"]
    return [[uses.maker[token.buffer], *uses.users[token.buffer]] for token in tokens if token]


def require_reorderable(program: Program, state: Mapping[int, torch.Tensor], several: bool) -> None:
    """Refuse what would go wrong on several ranks, or with `several` micro-batches in flight. `state` is by input."""
    written = users_of_written_inputs(program)
    returned = {ref.buffer for ref in program.outputs}
    for position, tensor in state.items():
        if program.inputs[position].buffer in returned and (
            position in written or isinstance(tensor, torch.nn.Parameter)
        ):
            raise UncapturableError("loss_fn returns one of the model's own tensors")
        if not several:
            continue
        for number in written.get(position, ()):
            instruction = program.instructions[number]
            if instruction.phase != "forward" and not _ignores_statistics(instruction.type, instruction.args):
                raise UncapturableError(
                    f"its backward pass uses a tensor that the next micro-batch changes, at {instruction.place}"
                )


def require_own_memory(inputs: Sequence[torch.Tensor]) -> None:
    """Freeing a weight and gathering it again would part it from whatever shares its memory."""
    spans = (
        (tensor.data_ptr(), Ref.like(tensor, 0).extent_bytes, isinstance(tensor, torch.nn.Parameter))
        for tensor in inputs
        if tensor.numel()
    )
    if any_overlaps(spans):
        raise UncapturableError("a parameter shares its memory with another tensor")


def _ignores_statistics(kind: str, args: Sequence[object]) -> bool:
    return kind == "native_batch_norm_backward" and args[7] is True

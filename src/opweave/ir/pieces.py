"""Cuts a program into pieces that run apart: at other times, or on other ranks.

What passes between pieces is a value: a buffer as one instruction left it. So a write in place makes a new value, and
pieces depend on each other through values alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opweave.ir.program import Program, Ref

GIVEN = -1


class Value(NamedTuple):
    buffer: int
    writer: int = GIVEN  # The instruction, unless it is an input as given.


@dataclass(frozen=True)
class Piece:
    instructions: list[int]  # Positions in the whole program.
    program: Program
    inputs: list[Value]
    outputs: list[Value]
    overwritten: list[Value]  # Inputs that it writes to, though something else needs them too.


@dataclass(frozen=True)
class Cut:
    pieces: list[Piece]
    bases: dict[int, Ref]
    final: dict[int, Value]  # Of the buffers that are the program's outputs.
    maker: dict[Value, int]  # By piece, as is the next.
    readers: dict[Value, list[int]]


def cut(program: Program, groups: Sequence[Sequence[int]]) -> Cut:
    """Every instruction is in one group, and no two groups may each need the other."""
    piece_of = {number: piece for piece, group in enumerate(groups) for number in group}
    latest = {ref.buffer: Value(ref.buffer) for ref in program.inputs}
    given = set(latest)
    needs: list[dict[int, Value]] = [{} for _ in groups]
    for number, instruction in enumerate(program.instructions):
        piece = piece_of[number]
        for ref in instruction.operands():
            value = latest[ref.buffer]
            if piece_of.get(value.writer) != piece and needs[piece].setdefault(ref.buffer, value) != value:
                raise ValueError(f"piece {piece} needs two states of one buffer")
        for buffer in (*instruction.writes, *(ref.buffer for ref in instruction.results if ref)):
            latest[buffer] = Value(buffer, number)
    final = {ref.buffer: latest[ref.buffer] for ref in program.outputs}
    readers: dict[Value, list[int]] = {value: [] for value in final.values()}
    for piece, needed in enumerate(needs):
        for value in needed.values():
            readers.setdefault(value, []).append(piece)
    maker = {value: piece_of[value.writer] for value in readers if value.writer != GIVEN}
    made: list[list[Value]] = [[] for _ in groups]
    for value, piece in maker.items():
        made[piece].append(value)
    bases, pieces = program.bases(), []
    for group, needed, outputs in zip(groups, needs, made, strict=True):
        numbers = sorted(group)
        writer = {buffer: number for number in numbers for buffer in program.instructions[number].writes}
        if any(writer.get(value.buffer, value.writer) != value.writer for value in outputs):
            raise ValueError("a piece overwrites what another needs from it")
        own = replace(
            program,
            instructions=[program.instructions[number] for number in numbers],
            inputs=[bases[buffer] for buffer in needed],
            outputs=[bases[value.buffer] for value in outputs],
        )
        overwritten = [needed[buffer] for buffer in writer.keys() & needed.keys() - given]
        overwritten = [value for value in overwritten if len(readers[value]) > 1]
        pieces.append(Piece(numbers, own, list(needed.values()), outputs, overwritten))
    return Cut(pieces, bases, final, maker, readers)


def cut_at_gate(program: Program, graph_inputs: int, graph_outputs: int) -> tuple[Program, Program]:
    """For callers that run the backward pass later, and pass tensors on by position.

    The forward part also returns the buffers that the backward part needs, which takes them before its seeds.
    """
    gate = sum(instruction.phase == "forward" for instruction in program.instructions)
    whole = cut(program, [range(gate), range(gate, len(program.instructions))])
    forward, backward = whole.pieces
    inputs, seeds = program.inputs[:graph_inputs], program.inputs[graph_inputs:]
    outputs, gradients = program.outputs[:graph_outputs], program.outputs[graph_outputs:]
    needed = {*backward.inputs, *(whole.final[ref.buffer] for ref in gradients)}
    earlier = {value.buffer for value in needed if value.writer < gate} - {ref.buffer for ref in seeds}
    saved = [whole.bases[buffer] for buffer in sorted(earlier)]
    return (
        replace(forward.program, inputs=inputs, outputs=[*outputs, *saved]),
        replace(backward.program, inputs=[*saved, *seeds], outputs=gradients),
    )


def bytes_held_beside(cut: Cut) -> list[int]:
    """When the pieces run in order: for each, the memory of the buffers that are alive and that it does not touch."""
    last = len(cut.pieces) - 1
    spans: dict[int, tuple[int, int]] = {}  # By buffer: the first and the last piece during which it is alive.
    for value, readers in cut.readers.items():
        stays = value.writer == GIVEN or value.buffer in cut.final
        born, dies = cut.maker.get(value, 0), last if stays else max(readers)
        first, final = spans.get(value.buffer, (born, dies))
        spans[value.buffer] = min(first, born), max(final, dies)
    held = []
    for number, piece in enumerate(cut.pieces):
        alive = {buffer for buffer, (born, dies) in spans.items() if born <= number <= dies}
        own = {value.buffer for value in (*piece.inputs, *piece.outputs)}
        held.append(sum(cut.bases[buffer].extent_bytes for buffer in alive - own))
    return held

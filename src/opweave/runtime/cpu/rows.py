"""Which of a program's operators can run in tiles, as `Tile` in kernels/operators/direct.h shares out their rows."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from opweave.core.graph import Graph
from opweave.core.tiles import RowOp
from opweave.ir.loops import TOTALS, LoopArguments, needs_whole_rows, steps_of
from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.loops.accesses import value_now

ours = torch.ops.opweave


class _Walk(NamedTuple):
    """Through one tensor: the sizes and strides of the dimensions that are shared out, and then of the others."""

    ref: Ref
    shared: list[tuple[int, int]]
    within: list[tuple[int, int]]

    def keeps_pace(self, base: Ref) -> bool:
        """Whether any share of the rows touches only the same share of the buffer."""
        dims = [(size, stride) for size, stride in self.shared if size != 1]
        if not dims or self.ref.dtype is not base.dtype or not base.is_dense or math.prod(dims[0]) != base.numel:
            return False
        last = self.ref.offset + sum((size - 1) * stride for size, stride in self.within)
        return all(outer[1] == math.prod(inner) for outer, inner in pairwise(dims)) and last < dims[-1][1]


class _Split(NamedTuple):
    rows: int
    kernel: int
    walks: list[_Walk]


def row_ops_of(program: Program, graph: Graph, kernels: Sequence[list[Any]]) -> dict[int, RowOp]:
    bases, given = program.bases(), {ref.buffer for ref in program.inputs}
    found: dict[int, RowOp] = {}
    touched: dict[int, tuple[set[int], set[int], set[int]]] = {}  # By operator: all, changed, and out of pace.
    for number, (instruction, own) in enumerate(zip(program.instructions, kernels, strict=True)):
        split = _split_loop(instruction) if instruction.op is ours.loop.default else _split_product(instruction, own)
        if split is None or not given.isdisjoint(instruction.writes):
            continue
        buffers = {walk.ref.buffer for walk in split.walks}
        changed = {*instruction.writes, *(ref.buffer for ref in instruction.results if ref)}
        uneven = {walk.ref.buffer for walk in split.walks if not walk.keeps_pace(bases[walk.ref.buffer])}
        touched[number], aligned = (buffers, changed, uneven), set()
        for other in found.keys() & graph.predecessors[number]:
            its_buffers, its_changed, its_uneven = touched[other]
            if ((changed & its_buffers) | (its_changed & buffers)).isdisjoint(uneven | its_uneven):
                aligned.add(other)
        found[number] = RowOp(value_now(split.rows), split.kernel, frozenset(aligned))
    return found


def _split_loop(instruction: Instruction) -> _Split | None:
    """By rows, or by columns if there is only one row."""
    loop = LoopArguments(*instruction.args)
    steps, rows = steps_of(loop.code), math.prod(loop.sizes[:-1])
    if loop.error or (rows == 1 and needs_whole_rows(steps)):
        return None
    totals = {step.slot for step in steps if step.operation in TOTALS}  # The last tile to end writes all of each.
    shared = len(loop.sizes) if rows == 1 else len(loop.sizes) - 1
    walks = []
    for slot, ref in enumerate((*loop.read, *loop.written, *filter(None, instruction.results))):
        dims = list(zip(loop.sizes, loop.strides_of(slot), strict=True))
        walks.append(_Walk(ref, [] if slot in totals else dims[:shared], dims[shared:]))
    return _Split(math.prod(loop.sizes[:shared]), 0, walks)


def _split_product(instruction: Instruction, kernels: list[Any]) -> _Split | None:
    """By the result's rows, or by the batch."""
    kernel = next((own for own in kernels if own in (ours.matmul.default, ours.addmm.default)), None)
    if kernel is None or instruction.target.dtype is torch.bfloat16:  # That has no direct call.
        return None
    *bias, left, right = instruction.operands()
    result = instruction.target
    if 1 not in right.strides[-2:] or any(ref.strides[-1] != 1 and ref.sizes[-1] != 1 for ref in (*bias, result)):
        return None  # It has no direct call.

    def by_first_dimension(ref: Ref) -> _Walk:
        first, *others = zip(ref.sizes, ref.strides, strict=True)
        return _Walk(ref, [first], others)

    shared, whole = ([left, right, result], bias) if len(left.sizes) == 3 else ([left, result], [*bias, right])
    walks = [*map(by_first_dimension, shared), *(_Walk(ref, [], []) for ref in whole)]
    return _Split(result.sizes[0], kernels.index(kernel), walks)

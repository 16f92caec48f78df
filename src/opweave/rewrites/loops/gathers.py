"""Operators that pick rows of a table, as stages."""

from collections.abc import Callable
from typing import Any

import torch

from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.reductions import Rows
from opweave.rewrites.loops.stage import NewBuffer, Stage, Store
from opweave.rewrites.loops.terms import checked, loaded

aten = torch.ops.aten


def _picked_rows(table: Ref, indices: Ref, target: Ref) -> list[Stage]:
    if indices.dtype is not torch.int64 or len(table.sizes) < 2 or not indices.sizes:
        return []
    rows = Rows(target, range(len(indices.sizes), len(target.sizes)))
    index = loaded(rows.domain.access(indices, rows.across))
    offset = checked((index >= 0) & (index < table.sizes[0]), index) * table.strides[0]
    first_row = rows.domain.access(table._replace(sizes=table.sizes[1:], strides=table.strides[1:]))
    store = Store(rows.domain.access(target), loaded(first_row, offset))
    return [Stage(rows.domain.count, [store], rows.size, "index out of range in self")]


def _embedding(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    return _picked_rows(instruction.args[0], instruction.args[1], instruction.target)


def _index_select(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    table, dim, indices = instruction.args
    return _picked_rows(table, indices, instruction.target) if dim == 0 else []


GATHERS: dict[Any, Callable[[Instruction, NewBuffer], list[Stage]]] = {
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
}

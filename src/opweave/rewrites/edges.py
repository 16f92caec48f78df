"""Gather, scale and scatter in one pass over a graph's edges, so that no tensor of messages is made.

    rows --> (gather) --> (x a weight for each edge, or each edge and head) --> scatter with a sum

A gradient has the same form, with the edges reversed. What else reads the messages keeps them. Only for float32,
along the first dimension.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major
from opweave.rewrites.uses import Uses, with_replaced

aten = torch.ops.aten
_BY_ROW, _BY_ELEMENT, _BY_SUBSCRIPT = range(3)  # As in operators/edges.h.
_GATHERS = {aten.index_select.default: _BY_ROW, aten.gather.default: _BY_ELEMENT, aten.index.Tensor: _BY_SUBSCRIPT}
_SCATTERS = {
    **dict.fromkeys([aten.index_add.default, aten.index_add_.default], _BY_ROW),
    **dict.fromkeys([aten.scatter_add.default, aten.scatter_add_.default], _BY_ELEMENT),
    **dict.fromkeys([aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default], _BY_SUBSCRIPT),
}
_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)


class _Ends(NamedTuple):
    """One end of every edge."""

    nodes: Ref  # As a matrix.
    indices: Ref
    indexing: int


def fuse_edges(program: Program) -> Program:
    if not any(item.op in _SCATTERS for item in program.instructions):
        return program
    uses = Uses(program)
    replacements: dict[int, list[Instruction]] = {}
    for number, item in enumerate(program.instructions):
        if item.op in _SCATTERS:
            replacements |= _Fusion(uses, number).replacements()
    return with_replaced(program, replacements)


class _Fusion:
    def __init__(self, uses: Uses, number: int) -> None:
        self.uses, self.number, self.scatter = uses, number, uses.program.instructions[number]
        self.members: list[int] = []

    def replacements(self) -> dict[int, list[Instruction]]:
        scatter, result = self.scatter, self.scatter.target
        indexing = _SCATTERS[scatter.op]
        messages = _summed_by(scatter, indexing)
        targets = messages and _ends_of(scatter, indexing, messages)
        if not messages or not targets or not result.has_strides(row_major(result.sizes)):
            return {}
        starts_at_zero = self._take_zeros()
        if scatter.writes and not starts_at_zero:
            return {}
        unscaled, weights = self._take_scaling(messages)
        sources = self._take_gather(unscaled)
        rows = sources.nodes if sources else _as_matrix(unscaled)
        if not rows:
            return {}
        fused = replace(
            scatter,
            op=torch.ops.opweave.sum_over_edges.default,
            args=(
                *(rows, sources and sources.indices, weights, targets.indices),
                *(None if starts_at_zero else targets.nodes, result.sizes[0]),
                *(sources.indexing if sources else _BY_ROW, indexing),
            ),
            results=(_as_matrix(result),),
            writes=(),
            label="+".join(self._at(member).type for member in sorted([*self.members, self.number])),
        )
        return {**{member: [] for member in self._left_unused(fused)}, self.number: [fused]}

    def _at(self, number: int) -> Instruction:
        return self.uses.program.instructions[number]

    def _maker_of(self, ref: Ref) -> Instruction | None:
        """If the scatter can do its work instead."""
        number = self.uses.maker.get(ref.buffer)
        if number is None or (maker := self._at(number)).results != (ref,):
            return None
        is_near = (maker.phase, maker.place.unit) == (self.scatter.phase, self.scatter.place.unit)
        stays = all(self.uses.stays(own.buffer, number, self.number) for own in (ref, *maker.operands()))
        return maker if is_near and stays and self.uses.keeps_errors_in_order(number, self.number) else None

    def _take(self, ref: Ref) -> None:
        self.members.append(self.uses.maker[ref.buffer])

    def _take_zeros(self) -> bool:
        start = self.scatter.args[0]
        maker = self._maker_of(start)
        if not maker or maker.op not in _ZEROS:
            return False
        if self.scatter.writes and self.uses.users[start.buffer][0] != self.number:
            return False
        self._take(start)
        return True

    def _take_scaling(self, messages: Ref) -> tuple[Ref, Ref | None]:
        maker = self._maker_of(messages)
        if maker and maker.op is aten.mul.Tensor and all(map(_is_float32, maker.args)):
            for unscaled, factor in (maker.args, maker.args[::-1]):
                if unscaled.sizes == messages.sizes and (weights := _as_weights(factor, messages)):
                    self._take(messages)
                    return unscaled, weights
        return messages, None

    def _take_gather(self, messages: Ref) -> _Ends | None:
        maker = self._maker_of(messages)
        sources = _ends_of(maker, _GATHERS[maker.op], messages) if maker and maker.op in _GATHERS else None
        if sources:
            self._take(messages)
        return sources

    def _left_unused(self, fused: Instruction) -> set[int]:
        gone, still_read = {self.number}, {ref.buffer for ref in fused.operands()}
        for member in sorted(self.members, reverse=True):
            buffer = self._at(member).target.buffer
            is_needed = buffer in self.uses.returned | still_read or not gone.issuperset(self.uses.users[buffer])
            if buffer in self.scatter.writes or not is_needed:
                gone.add(member)
        return gone


def _is_float32(ref: Any) -> bool:
    return type(ref) is Ref and ref.dtype is torch.float32 and 0 not in ref.sizes


def _summed_by(scatter: Instruction, indexing: int) -> Ref | None:
    if indexing == _BY_SUBSCRIPT:
        messages, only_adds = scatter.args[2:4]
    else:
        messages, only_adds = scatter.args[3], scatter.args[4:] in ((), (1,))
    return messages if only_adds and _is_float32(messages) else None


def _ends_of(item: Instruction, indexing: int, messages: Ref) -> _Ends | None:
    """Of a gather or a scatter that moves whole rows."""
    nodes = item.args[0]
    if not _is_float32(nodes) or len(nodes.sizes) < 2 or nodes.sizes[1:] != messages.sizes[1:]:
        return None
    if indexing == _BY_SUBSCRIPT:
        indices = item.args[1][0] if len(item.args[1]) == 1 else None
    else:
        indices = item.args[2] if item.args[1] % len(nodes.sizes) == 0 else None
    if type(indices) is not Ref or indices.dtype is not torch.int64:
        return None
    if indices.sizes != (messages.sizes if indexing == _BY_ELEMENT else messages.sizes[:1]):
        return None
    is_same_along_rows = indices.has_strides((indices.strides[0], *(0 for _ in indices.sizes[1:])))
    if not is_same_along_rows or not (matrix := _as_matrix(nodes)):
        return None
    return _Ends(matrix, indices._replace(sizes=indices.sizes[:1], strides=indices.strides[:1]), indexing)


def _as_matrix(ref: Ref) -> Ref | None:
    if len(ref.sizes) == 2:
        return ref
    if not ref.has_strides((ref.strides[0], *row_major(ref.sizes[1:]))):
        return None
    return ref._replace(sizes=(ref.sizes[0], math.prod(ref.sizes[1:])), strides=(ref.strides[0], 1))


def _as_weights(factor: Ref, messages: Ref) -> Ref | None:
    """With a column for each head, or only one."""
    if len(factor.sizes) != len(messages.sizes) or factor.sizes[0] != messages.sizes[0]:
        return None
    constant_along = factor.sizes[2:] or factor.sizes[1:]
    if any(size != 1 for size in constant_along):
        return None
    return factor._replace(sizes=factor.sizes[:2], strides=factor.strides[:2])

"""Takes a large head and its cross-entropy through some rows at a time, so that the logits never exist whole.

    product --> log_softmax --> nll_loss ... nll_loss' --> log_softmax' --> products and sums

Each tile goes all the way in the forward pass, as if the loss's gradient were 1. Its true gradient is one number, which
multiplies the results where eager would have made them. So no product is made twice.
"""

from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.kernels import adds_a_row
from opweave.rewrites.loops.accesses import value_now
from opweave.rewrites.uses import Uses, with_replaced

aten = torch.ops.aten
_MEAN, _SUM = 1, 2  # PyTorch's kinds of reduction.
LEAST_LOGITS_BYTES = 64 << 20
LEAST_ROWS_IN_A_TILE = 512  # Each tile passes over the weight and its gradient once more.
_FEWEST_TILES, _MOST_TILES = 2, 8


class _Head(NamedTuple):
    """Positions in the program."""

    product: int
    softmax: int
    loss: int
    backward: tuple[int, ...]  # Of the loss and of the softmax, if the program has them.
    readers: list[int]  # Of the logits' gradient.


def tile_heads(program: Program) -> Program:
    losses = [at for at, item in enumerate(program.instructions) if _is_large_loss(item)]
    if not losses:
        return program
    uses, changed = Uses(program), program.copy()
    replacements: dict[int, list[Instruction]] = {}
    for number in losses:
        if (head := _head_before(uses, number)) and _can_be_done_at_once(uses, head):
            replacements |= _Tiling(changed, head).replacements()
    return with_replaced(changed, replacements) if replacements else program


def _tiles_for(scores: Ref) -> int:
    return min(value_now(scores.sizes[0]) // LEAST_ROWS_IN_A_TILE, _MOST_TILES)


def _is_large_loss(item: Instruction) -> bool:
    if item.op is not aten.nll_loss_forward.default or item.phase != "forward":
        return False
    scores, labels, class_weights, reduction, _ = item.args
    is_plain = class_weights is None and reduction in (_MEAN, _SUM) and type(labels) is Ref
    if not is_plain or len(scores.sizes) != 2 or scores.dtype not in (torch.float32, torch.float64):
        return False
    is_large = value_now(scores.numel) * scores.dtype.itemsize >= LEAST_LOGITS_BYTES
    return is_large and _tiles_for(scores) >= _FEWEST_TILES and scores.sizes[0] >= _tiles_for(scores)


def _head_before(uses: Uses, loss: int) -> _Head | None:
    """None if anything else sees the logits, the softmax or their gradients."""
    items = uses.program.instructions

    def maker_of(ref: Ref) -> int | None:
        number = uses.maker.get(ref.buffer)
        return number if number is not None and items[number].results == (ref,) else None

    scores = items[loss].args[0]
    softmax = maker_of(scores)
    if softmax is None or items[softmax].op is not aten._log_softmax.default or items[softmax].args[1] not in (1, -1):
        return None
    logits = items[softmax].args[0]
    product = maker_of(logits)
    if product is None or not _is_a_layer(items[product]) or not uses.only_feeds(logits.buffer, softmax):
        return None
    backward = tuple(number for number in uses.users[scores.buffer] if number != loss)
    hidden = [logits, scores, *(items[number].target for number in backward if len(items[number].results) == 1)]
    if any(ref.buffer in uses.returned or uses.writers[ref.buffer] for ref in hidden):
        return None
    if not backward:
        return _Head(product, softmax, loss, (), [])
    if len(backward) != 2 or not _are_its_gradients(uses, items[loss], *backward):
        return None
    gradient = items[backward[1]].target
    readers = uses.users[gradient.buffer]
    are_known = all(_rows_in(items[number], gradient) for number in readers)
    return _Head(product, softmax, loss, backward, readers) if are_known else None


def _is_a_layer(item: Instruction) -> bool:
    is_product = item.op is aten.mm.default or (item.op is aten.addmm.default and adds_a_row(item))
    return is_product and all(type(arg) is not torch.Tensor for arg in item.args)


def _are_its_gradients(uses: Uses, loss: Instruction, first: int, second: int) -> bool:
    of_loss, of_softmax = (uses.program.instructions[number] for number in (first, second))
    if (of_loss.op, of_softmax.op) != (aten.nll_loss_backward.default, aten._log_softmax_backward_data.default):
        return False
    are_joined = of_softmax.args[:2] == (of_loss.target, loss.args[0]) and of_softmax.args[2] in (1, -1)
    is_of_this_loss = type(of_loss.args[0]) is Ref and of_loss.args[1:] == (*loss.args, loss.results[1])
    return are_joined and is_of_this_loss and uses.only_feeds(of_loss.target.buffer, second)


def _rows_in(reader: Instruction, gradient: Ref) -> dict[int, int] | None:
    """By argument: the dimension that has the logits' rows. None for a use that tiles cannot serve."""
    if reader.op is aten.sum.dim_IntList:
        return {0: 0} if reader.args[:2] == (gradient, [0]) and reader.args[3] is None else None
    if reader.op is not aten.mm.default or len({ref.buffer for ref in reader.operands()}) != 2:
        return None
    left, right = reader.args
    if left == gradient:
        return {0: 0}
    is_transposed = left == gradient._replace(sizes=gradient.sizes[::-1], strides=gradient.strides[::-1])
    return {0: 1, 1: 0} if is_transposed or right == gradient else None


def _can_be_done_at_once(uses: Uses, head: _Head) -> bool:
    """Whether all of it finds the same operands at the loss's turn."""
    items = uses.program.instructions
    members = [head.product, head.softmax, head.loss, *head.backward, *head.readers]
    made = {ref.buffer for number in members for ref in items[number].results if ref}
    operands = {ref.buffer for number in (head.product, head.loss, *head.readers) for ref in items[number].operands()}
    are_there = all(uses.maker.get(buffer, -1) < head.loss for buffer in operands - made)
    stay = all(uses.stays(buffer, head.product, max(members)) for buffer in operands)
    is_in_a_pipeline = any(items[number].place.unit for number in members)  # Each micro-batch would hold gradients.
    return are_there and stay and not is_in_a_pipeline


def _slice_of(ref: Ref, dim: int, begin: int, end: int) -> Ref:
    sizes = (*ref.sizes[:dim], end - begin, *ref.sizes[dim + 1 :])
    return ref._replace(offset=ref.offset + begin * ref.strides[dim], sizes=sizes)


class _Tiling:
    def __init__(self, program: Program, head: _Head) -> None:
        self._program, self._head = program, head
        self._at = program.instructions.__getitem__
        self._made: list[Instruction] = []
        self._loss = self._at(head.loss)
        self._type = self._loss.args[0].dtype
        self._losses: list[Ref] = []  # By tile, as is the next.
        self._counts: list[Ref] = []
        self._parts: dict[int, list[Ref]] = {number: [] for number in head.readers}

    def replacements(self) -> dict[int, list[Instruction]]:
        head, scores = self._head, self._loss.args[0]
        counting = (scores.sizes[1], torch.int64, None, torch.device("cpu"), None)
        words = self._add(self._loss, aten.arange.default, counting, scores.sizes[1:], torch.int64)
        tiles = _tiles_for(scores)
        for begin, end in pairwise(scores.sizes[0] * tile // tiles for tile in range(tiles + 1)):
            self._add_tile(begin, end, words)
        unscaled = {number: self._joined(number) for number in head.readers}
        self._add_totals()
        replacements: dict[int, list[Instruction]] = {head.product: [], head.softmax: [], head.loss: self._taken()}
        if head.backward:
            scale = self._add_scale(self._at(head.backward[0]))
            replacements |= {head.backward[0]: self._taken(), head.backward[1]: []}
            for number, ref in unscaled.items():
                replacements[number] = [replace(self._at(number), op=aten.mul.Tensor, args=(ref, scale))]
        return replacements

    def _taken(self) -> list[Instruction]:
        made, self._made = self._made, []
        return made

    def _add(self, like: Instruction, op: Any, args: tuple[Any, ...], sizes: tuple[int, ...], dtype: Any = None) -> Ref:
        result = self._program.new_buffer(dtype or self._type, sizes)
        self._made.append(replace(like, op=op, args=args, results=(result,), writes=(), label=""))
        return result

    def _add_tile(self, begin: int, end: int, words: Ref) -> None:
        head, (scores, labels, _, _, ignored) = self._head, self._loss.args
        product, softmax, sizes = self._at(head.product), self._at(head.softmax), (end - begin, scores.sizes[1])
        args = list(product.args)
        left = 0 if product.op is aten.mm.default else 1
        args[left] = _slice_of(args[left], 0, begin, end)
        earlier = (*self._losses, *chain.from_iterable(self._parts.values()))  # Side by side, tiles would save nothing.
        logits = self._add(
            replace(product, follows=tuple(ref.buffer for ref in earlier)), product.op, tuple(args), sizes
        )
        own = self._add(softmax, softmax.op, (logits, *softmax.args[1:]), sizes)
        own_labels = _slice_of(labels, 0, begin, end)
        gradient = self._add_gradient(own, own_labels, words) if head.backward else None
        loss, count = (self._program.new_buffer(self._type, ()) for _ in range(2))
        self._made.append(replace(self._loss, args=(own, own_labels, None, _SUM, ignored), results=(loss, count)))
        self._losses.append(loss)
        self._counts.append(count)
        for number in head.readers:
            assert gradient is not None
            self._add_reader(number, gradient, begin, end)

    def _add_gradient(self, scores: Ref, labels: Ref, words: Ref) -> Ref:
        """Each word's chance, less 1 for the right word. Element-wise, so that it joins the softmax's pass."""
        like, sizes = self._at(self._head.softmax), scores.sizes
        column = labels._replace(sizes=(sizes[0], 1), strides=(labels.strides[0], 1))
        is_right = self._add(like, aten.eq.Tensor, (words, column), sizes, torch.bool)
        chances = self._add(like, aten.exp.default, (scores,), sizes)
        less_one = self._add(like, aten.sub.Tensor, (chances, 1, 1), sizes)
        gradient = self._add(like, aten.where.self, (is_right, less_one, chances), sizes)
        counts = self._add(like, aten.ne.Scalar, (column, self._loss.args[4]), column.sizes, torch.bool)
        return self._add(like, aten.mul.Tensor, (gradient, counts), sizes)

    def _add_reader(self, number: int, gradient: Ref, begin: int, end: int) -> None:
        reader, whole = replace(self._at(number), phase="forward"), self._at(self._head.backward[1]).target
        rows, args, parts = _rows_in(reader, whole), list(reader.args), self._parts[number]
        assert rows is not None
        for position, dim in rows.items():
            if args[position].buffer != whole.buffer:
                args[position] = _slice_of(args[position], dim, begin, end)
            else:
                order = -1 if dim else 1
                args[position] = gradient._replace(sizes=gradient.sizes[::order], strides=gradient.strides[::order])
        if reader.op is aten.mm.default and len(rows) == 1:
            parts.append(self._add(reader, reader.op, tuple(args), (end - begin, reader.target.sizes[1])))
        elif reader.op is aten.mm.default and parts:
            added = replace(reader, op=aten.addmm_.default, args=(parts[0], *args, 1, 1), results=(None,))
            self._made.append(replace(added, writes=(parts[0].buffer,)))
        else:
            parts.append(self._add(reader, reader.op, tuple(args), reader.target.sizes))

    def _joined(self, number: int) -> Ref:
        reader, parts = replace(self._at(number), phase="forward"), self._parts[number]
        if reader.op is aten.mm.default and len(parts) > 1:
            return self._add(reader, aten.cat.default, (parts, 0), reader.target.sizes)
        return self._sum_of(reader, parts)

    def _sum_of(self, like: Instruction, terms: list[Ref]) -> Ref:
        total, *others = terms
        for term in others:
            total = self._add(like, aten.add.Tensor, (total, term, 1), total.sizes)
        return total

    def _add_totals(self) -> None:
        (loss, count), summed = self._loss.results, self._sum_of(self._loss, self._losses)
        self._sum_of(self._loss, self._counts)
        self._made[-1].results = (count,)
        divisor = count if self._loss.args[3] == _MEAN else 1
        self._made.append(replace(self._loss, op=aten.div.Tensor, args=(summed, divisor), results=(loss,)))

    def _add_scale(self, backward: Instruction) -> Ref:
        """If every label is ignored, the mean is NaN, but its gradients are 0."""
        scale, count = backward.args[0], self._loss.results[1]
        if self._loss.args[3] == _MEAN:
            scale = self._add(backward, aten.div.Tensor, (scale, count), ())
        is_empty = self._add(backward, aten.eq.Scalar, (count, 0), (), torch.bool)
        return self._add(backward, aten.masked_fill.Scalar, (scale, is_empty, 0), ())

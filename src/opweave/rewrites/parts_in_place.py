"""Write the parts of a `cat`, a padding or a slice's gradient straight into the result.

Each becomes a copy into a slice, which joins the loop that computes the part, so the part is never stored apart.
A slice's gradient is mostly zeros. In a sum of gradients, only the slice is added.
"""

from typing import Any

import torch

from opweave.ir.loops import TYPES
from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.uses import Uses, with_replaced

aten = torch.ops.aten
_SLICE_GRADIENTS = (aten.slice_backward.default, aten.select_backward.default)


def write_parts_in_place(program: Program) -> Program:
    items, sums = program.instructions, _Sums(program)
    for number in reversed(range(len(items))):
        sums.rewrite(number)
    replacements = sums.replacements
    for number, item in enumerate(items):
        if number not in replacements and item.op in _WRITERS and _is_plain(item):
            result = _Result(item, item.target)
            result.make_empty()
            _WRITERS[item.op](item, result)
            replacements[number] = result.instructions
    return with_replaced(program, replacements)


def _is_plain(item: Instruction) -> bool:
    result = item.results[0]
    if result is None or result.dtype not in TYPES or 0 in result.sizes:
        return False
    parts = item.args[0] if item.op is aten.cat.default else item.args[: 2 if item.op is aten.add.Tensor else 1]
    return all(type(part) is Ref and part.dtype is result.dtype and 0 not in part.sizes for part in parts)


class _Result:
    """Gathers the instructions that fill it."""

    def __init__(self, model: Instruction, whole: Ref) -> None:
        self.whole, self._model = whole, model
        self.instructions: list[Instruction] = []

    def make(self, op: Any, *args: Any) -> None:
        self.instructions.append(Instruction(op, args, (self.whole,), (), self._model.phase, self._model.place))

    def make_empty(self) -> None:
        sizes, strides = list(self.whole.sizes), list(self.whole.strides)
        self.make(aten.empty_strided.default, sizes, strides, self.whole.dtype, None, torch.device("cpu"), None)

    def write(self, op: Any, window: Ref, *args: Any) -> None:
        model = self._model
        self.instructions.append(Instruction(op, (window, *args), (None,), (window.buffer,), model.phase, model.place))

    def fill_around(self, outer: Ref, dim: int, start: int, length: int, value: Any) -> Ref:
        """Returns the slice that it leaves."""
        for first, count in ((0, start), (start + length, outer.sizes[dim] - start - length)):
            if count != 0:
                self.write(aten.fill_.Scalar, _sliced(outer, dim, first, count), value)
        return _sliced(outer, dim, start, length)


def _sliced(ref: Ref, dim: int, start: int, length: int, step: int = 1) -> Ref:
    sizes, strides = list(ref.sizes), list(ref.strides)
    sizes[dim], strides[dim] = length, strides[dim] * step
    return ref._replace(offset=ref.offset + start * ref.strides[dim], sizes=tuple(sizes), strides=tuple(strides))


def _write_cat(item: Instruction, result: _Result) -> None:
    (parts, dim), start = item.args, 0
    for part in parts:
        result.write(aten.copy_.default, _sliced(result.whole, dim, start, part.sizes[dim]), part, False)
        start += part.sizes[dim]


def _write_padding(item: Instruction, result: _Result) -> None:
    """A negative padding crops."""
    (source, pads, value), window = item.args, result.whole
    for from_last, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        dim = -1 - from_last
        length = source.sizes[dim] + min(before, 0) + min(after, 0)
        if length <= 0:
            return result.write(aten.fill_.Scalar, window, value)
        source = _sliced(source, dim, -min(before, 0), length)
        window = result.fill_around(window, dim, max(before, 0), length, value)
    result.write(aten.copy_.default, window, source, False)


def _slice_of(gradient: Instruction) -> tuple[int, int, Ref, int]:
    """The dimension, the start, the part with that dimension, and the step."""
    part, sizes, dim, start = gradient.args[:4]
    dim, start = dim % len(sizes), start if start >= 0 else max(start + sizes[dim], 0)
    if gradient.op is aten.slice_backward.default:
        return dim, start, part, gradient.args[5]
    sizes, strides = ((*own[:dim], 1, *own[dim:]) for own in (part.sizes, part.strides))
    return dim, start, part._replace(sizes=sizes, strides=strides), 1


def _write_slice_gradient(item: Instruction, result: _Result) -> None:
    dim, start, part, step = _slice_of(item)
    if step == 1:
        result.fill_around(result.whole, dim, start, part.sizes[dim], 0)
    else:
        result.write(aten.fill_.Scalar, result.whole, 0)
    result.write(aten.copy_.default, _sliced(result.whole, dim, start, part.sizes[dim], step), part, False)


_WRITERS = {
    aten.cat.default: _write_cat,
    aten.constant_pad_nd.default: _write_padding,
    **dict.fromkeys(_SLICE_GRADIENTS, _write_slice_gradient),
}


class _Sums:
    """From the last to the first, so that a running sum is kept where it ends."""

    def __init__(self, program: Program) -> None:
        self._items, self._uses = program.instructions, Uses(program)
        self._homes: dict[int, Ref] = {}  # By the position of a sum that a later one continues.
        self.replacements: dict[int, list[Instruction]] = {}

    def rewrite(self, number: int) -> None:
        if (found := self._terms_of(number)) is None:
            return
        (other, sliced), item = found, self._items[number]
        result = _Result(item, self._homes.get(number, item.target))
        earlier = self._maker_for(other, number)
        if earlier is not None and self._terms_of(earlier):
            self._homes[earlier] = result.whole
        elif earlier is not None and self._is_slice_gradient(earlier, number):
            result.make_empty()
            _write_slice_gradient(self._items[earlier], result)
            self.replacements[earlier] = []
        else:
            result.make(aten.clone.default, other, None)
        dim, start, part, step = _slice_of(self._items[sliced])
        result.write(aten.add_.Tensor, _sliced(result.whole, dim, start, part.sizes[dim], step), part, 1)
        self.replacements |= {sliced: [], number: result.instructions}

    def _terms_of(self, number: int) -> tuple[Ref, int] | None:
        """Of a sum with a slice's gradient: the other term, and that gradient's position."""
        item = self._items[number]
        if item.op is not aten.add.Tensor or item.args[2] != 1 or not _is_plain(item):
            return None
        first, second = item.args[:2]
        if first.buffer == second.buffer or first.sizes != second.sizes:
            return None
        for other, term in ((first, second), (second, first)):
            if (maker := self._maker_for(term, number)) is not None and self._is_slice_gradient(maker, number):
                return other, maker
        return None

    def _maker_for(self, term: Ref, reader: int) -> int | None:
        """If it makes the term for this reader alone, in the same pass."""
        maker = self._uses.maker.get(term.buffer)
        if maker is None or not self._uses.only_feeds(term.buffer, reader) or self._items[maker].results != (term,):
            return None
        parts = {(item.phase == "forward", item.place.unit) for item in (self._items[maker], self._items[reader])}
        return maker if len(parts) == 1 else None

    def _is_slice_gradient(self, number: int, reader: int) -> bool:
        item = self._items[number]
        return item.op in _SLICE_GRADIENTS and _is_plain(item) and self._uses.can_wait(number, reader)

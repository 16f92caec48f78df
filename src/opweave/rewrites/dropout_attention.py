"""Attention with dropout in one operator for each pass, so that no matrix of scores or weights is made or kept.

    queries x keys --> (scale) --> (mask) --> softmax --> dropout --> x values

That is what `scaled_dot_product_attention` runs on a CPU, and what people write by hand. Eager's own operator still
draws the mask, which is then kept as bytes. Only for float32, and only if nothing else reads the scores or weights.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major, transposed
from opweave.rewrites.uses import Uses, with_replaced

aten, ours = torch.ops.aten, torch.ops.opweave
_Test = Callable[[Instruction], Any]
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor, aten.mul_.Scalar)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar, aten.div_.Tensor, aten.div_.Scalar)
_SUMS = (aten.add.Tensor, aten.add_.Tensor)
_FILLS = (aten.masked_fill.Scalar, aten.masked_fill_.Scalar)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)


class _NoMatchError(Exception):
    pass


def fuse_dropout_attention(program: Program) -> Program:
    draws = [at for at, item in enumerate(program.instructions) if item.op is aten.bernoulli_.float]
    if not draws or not any(item.op in _SOFTMAXES for item in program.instructions):
        return program
    uses, changed = Uses(program), program.copy()
    replacements: dict[int, list[Instruction]] = {}
    for number in draws:
        try:
            replacements |= _Fusion(uses, number).replacements(changed)
        except _NoMatchError:
            continue
    return with_replaced(changed, replacements) if replacements else program


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatchError


def _factor_in(item: Instruction) -> float | None:
    """Of an operator that multiplies or divides by a plain number."""
    if item.op not in (*_PRODUCTS, *_QUOTIENTS) or type(item.args[0]) is not Ref:
        return None
    number = item.args[1]
    if type(number) not in (int, float) or not 1e-10 < abs(number) < 1e10:
        return None
    return float(number if item.op in _PRODUCTS else 1 / number)


def _carried_over(view: Ref, source: Ref, target: Ref) -> Ref | None:
    """For a view that permutes `source`: the same elements of `target`, which has the sizes of `source`."""
    steps = {(size, own): other for size, own, other in zip(source.sizes, source.strides, target.strides, strict=True)}
    dims = list(zip(view.sizes, view.strides, strict=True))
    is_whole = (view.offset, view.numel, view.dtype) == (source.offset, source.numel, target.dtype)
    if not is_whole or source.sizes != target.sizes or not all(dim[0] == 1 or dim in steps for dim in dims):
        return None
    return target._replace(sizes=view.sizes, strides=tuple(steps.get(dim, 1) for dim in dims))


class _Fusion:
    """Making one raises `_NoMatchError` unless the draws are for attention. Numbers are positions in the program."""

    def __init__(self, uses: Uses, draw: int) -> None:
        self._uses, self._items = uses, uses.program.instructions
        self._members: set[int] = set()  # They go.
        self._passed: set[int] = set()  # Copies that the kernels look through. They go if nothing else needs them.
        self._draws = draws = self._items[draw].args[0]
        _require(draws.dtype is torch.float32 and len(draws.sizes) in (3, 4) and 0 not in draws.sizes)
        self._sizes = draws.sizes if len(draws.sizes) == 4 else (1, *draws.sizes)
        self._chance, self._scale = self._items[draw].args[1], 1.0
        self._mask: Ref | None = None
        self._gradient: Ref | None = None  # Of the output.
        self._results: list[Ref | None] = [None] * 3  # The gradients of queries, keys and values.
        _require(self._is_scores(draws, draws.buffer) and len(users := uses.users[draws.buffer]) in (3, 4))
        first, self._division, dropping, *dropping_back = users
        _require(first == draw and uses.writers[draws.buffer] == [draw, self._division])
        _require(self._items[self._division].op in _QUOTIENTS and self._items[self._division].args[1] == self._chance)
        self._match_forward(dropping)
        if dropping_back:
            self._match_backward(dropping_back[0])
        self._require_hidden()

    def _is_scores(self, ref: Any, buffer: int) -> bool:
        """Whether it is all of that buffer, in the order of the scores."""
        if type(ref) is not Ref or (ref.buffer, ref.offset, ref.dtype) != (buffer, 0, torch.float32):
            return False
        is_alike = ref.sizes[-2:] == self._sizes[-2:] and ref.numel == math.prod(self._sizes)
        return is_alike and ref.has_strides(row_major(ref.sizes))

    def _by_head(self, ref: Any) -> Ref:
        """Of a batch of matrices."""
        _require(type(ref) is Ref and ref.dtype is torch.float32 and 0 not in ref.sizes)
        batch, heads = self._sizes[:2]
        return Ref(
            ref.buffer, ref.dtype, ref.offset, (batch, heads, *ref.sizes[1:]), (heads * ref.strides[0], *ref.strides)
        )

    def _take_maker(self, scores: Any, reader: int) -> tuple[int, Instruction]:
        """The last instruction to have made or changed them."""
        _require(type(scores) is Ref and scores.buffer in self._uses.maker and self._is_scores(scores, scores.buffer))
        writers = [number for number in self._uses.writers[scores.buffer] if number < reader]
        number = max(writers, default=self._uses.maker[scores.buffer])
        _require(self._is_scores(self._items[number].target, scores.buffer))
        self._members.add(number)
        return number, self._items[number]

    def _take_dropout(self, number: int) -> Ref:
        """Returns what it multiplies by the draws."""
        item = self._items[number]
        _require(item.op is aten.mul.Tensor and item.args[1] == self._draws)
        _require(self._is_scores(item.target, item.target.buffer))
        self._members.add(number)
        return item.args[0]  # type: ignore[no-any-return]

    def _readers(self, scores: Ref) -> list[int]:
        return [number for number in self._uses.users[scores.buffer] if number not in self._members]

    def _match_forward(self, dropping: int) -> None:
        number, item = self._take_maker(self._take_dropout(dropping), dropping)
        _require(item.op in _SOFTMAXES and item.args[1] in (-1, len(item.target.sizes) - 1))
        self._softmax = item
        number, item = self._take_maker(item.args[0], number)
        if item.op in (*_SUMS, *_FILLS):
            self._take_mask(item)
            number, item = self._take_maker(item.args[0], number)
        if factor := _factor_in(item):
            self._scale = factor
            number, item = self._take_maker(item.args[0], number)
        _require(item.op is aten.bmm.default)
        weights = self._items[dropping].target
        _require(len(readers := self._readers(weights)) in (1, 2))
        self._last_forward, weighing = readers[0], self._items[readers[0]]
        _require(weighing.op is aten.bmm.default and self._is_scores(weighing.args[0], weights.buffer))
        self._members.update(readers)
        self._heads = [self._by_head(item.args[0]), transposed(self._by_head(item.args[1]))]
        self._heads.append(self._by_head(weighing.args[1]))
        self._output = self._by_head(weighing.target)
        for back in (self._items[number] for number in readers[1:]):
            _require(back.op is aten.bmm.default and back.args[0] == transposed(weighing.args[0]))
            self._gradient, self._results[2] = self._by_head(back.args[1]), self._by_head(back.target)

    def _take_mask(self, item: Instruction) -> None:
        mask, setting = item.args[1:]
        dtype, wanted = (torch.float32, 1) if item.op in _SUMS else (torch.bool, -math.inf)
        _require(type(mask) is Ref and mask.dtype is dtype and setting == wanted)
        _require(item.target.sizes == self._draws.sizes)
        sizes = tuple(1 if stride == 0 else size for size, stride in zip(mask.sizes, mask.strides, strict=True))
        self._mask = mask._replace(sizes=sizes)

    def _match_backward(self, dropping: int) -> None:
        _, product = self._take_maker(self._take_dropout(dropping), dropping)
        _require(product.op is aten.bmm.default and transposed(self._by_head(product.args[1])) == self._heads[2])
        _require(self._gradient in (None, gradient := self._by_head(product.args[0])))
        self._gradient, weights = gradient, self._softmax.target
        item = self._take_only_reader(self._items[dropping].target)
        _require(item.op is aten._softmax_backward_data.default and item.args[1:3] == (weights, self._softmax.args[1]))
        if self._mask and self._mask.dtype is torch.bool:
            item = self._take_only_reader(item.target)
            _require(item.op in _FILLS and item.args[1][:3] == self._mask[:3] and item.args[2] == 0)
        if self._scale != 1:
            item = self._take_only_reader(item.target)
            _require(_factor_in(item) == self._scale)
        for number in self._readers(item.target):
            self._take_gradient(number, item.target.buffer)

    def _take_only_reader(self, scores: Ref) -> Instruction:
        _require(len(readers := self._readers(scores)) == 1)
        item = self._items[readers[0]]
        _require(self._is_scores(item.args[0], scores.buffer) and len(item.results) == 1 and not item.writes)
        _require(self._is_scores(item.target, item.target.buffer))
        self._members.add(readers[0])
        return item

    def _take_gradient(self, number: int, slopes: int) -> None:
        _require((item := self._items[number]).op is aten.bmm.default)
        (left, right), result = item.args, self._by_head(item.target)
        if self._is_scores(left, slopes):
            _require(self._by_head(right) == self._heads[1] and not self._results[0])
            self._results[0] = result
        else:
            _require(self._is_scores(right, slopes) and transposed(self._by_head(left)) == self._heads[0])
            _require(not self._results[1])
            self._results[1] = transposed(result)
        self._members.add(number)

    def _require_hidden(self) -> None:
        results = {ref.buffer for ref in (self._output, *self._results) if ref}
        for buffer in {self._items[number].target.buffer for number in self._members} - results:
            _require(buffer not in self._uses.returned and self._members.issuperset(self._uses.users[buffer]))
        _require(self._draws.buffer not in self._uses.returned)
        _require(not self._mask or self._uses.maker.get(self._mask.buffer) not in self._members)
        _require(len({self._items[number].place.unit for number in self._members}) == 1)

    def _source_of(self, view: Ref, is_copy: _Test) -> tuple[Ref, int] | None:
        """What an instruction that `is_copy` accepts has made the view from, if that lasts; and the instruction."""
        uses, number = self._uses, self._uses.maker.get(view.buffer)
        if number is None or not is_copy(item := self._items[number]) or type(source := item.args[0]) is not Ref:
            return None
        # Between the passes of a region, its caller may change the inputs and outputs.
        lasts = source.buffer not in uses.given | uses.returned and uses.is_final(source.buffer, number)
        is_near = item.place.unit == self._softmax.place.unit and not uses.writers[view.buffer]
        found = _carried_over(view, item.target, source) if lasts and is_near else None
        return (found, number) if found else None

    def _uncopied(self, view: Ref) -> Ref:
        if found := self._source_of(view, lambda item: item.op is aten.clone.default):
            self._passed.add(found[1])
            return found[0]
        return view

    def _take_scaling(self, which: int) -> None:
        """PyTorch scales queries and keys, and so their gradients."""
        if not (found := self._source_of(self._heads[which], _factor_in)):
            return
        factor = _factor_in(self._items[found[1]])
        if result := self._results[which]:
            if self._is_read_late(result):
                return
            if not (scaled := self._result_after(result, lambda item: _factor_in(item) == factor)):
                return
            self._results[which] = scaled
        self._heads[which], self._scale = found[0], self._scale * (factor or 1)
        self._passed.add(found[1])

    def _is_read_late(self, result: Ref) -> bool:
        """Whether another gradient is needed first. All three will be ready together."""
        users = self._uses.users
        others = [user for ref in self._results if ref and ref is not result for user in users[ref.buffer]]
        needed_at = [user for user in others if not _factor_in(self._items[user])]
        return any(other < own for other in needed_at for own in users[result.buffer])

    def _result_after(self, result: Ref, is_copy: _Test) -> Ref | None:
        """Takes the only reader of a result, if `is_copy` accepts it."""
        users = self._uses.users[result.buffer]
        if len(users) != 1 or result.buffer in self._uses.returned:
            return None
        item = self._items[users[0]]
        if item.writes or not is_copy(item) or item.place.unit != self._softmax.place.unit:
            return None
        if found := _carried_over(result, item.args[0], item.target):
            self._members.add(users[0])
        return found

    def replacements(self, program: Program) -> dict[int, list[Instruction]]:
        """`program` gets the new buffers."""
        uses, items = self._uses, self._items
        self._heads = list(map(self._uncopied, self._heads))
        self._take_scaling(1)
        self._take_scaling(0)
        gradient = self._gradient and self._uncopied(self._gradient)
        phase = items[self._last_forward].phase
        joined = self._result_after(self._output, lambda item: item.op is aten.clone.default and item.phase == phase)
        output = joined or self._output
        first, forward, last = min(self._members), uses.maker[output.buffer], max(self._members)
        _require(all(uses.stays(ref.buffer, first, last) for ref in self._heads))
        if gradient:
            _require(forward < last and uses.stays(gradient.buffer, self._first_backward(), last))
            _require(all(user > last for ref in self._results if ref for user in uses.users[ref.buffer]))
        kept = program.new_buffer(torch.bool, self._sizes)
        narrowing = aten.ne.Scalar, (self._draws._replace(sizes=kept.sizes, strides=kept.strides), 0), (kept,)
        replacements: dict[int, list[Instruction]] = {number: [] for number in self._members}
        replacements[self._division] = [self._call(self._division, *narrowing)]
        mask = self._lasting_mask(program, replacements)
        operands = (*self._heads, mask, kept, self._scale, self._chance, self._softmax.op is _SOFTMAXES[1])
        replacements[forward].append(self._call(forward, ours.dropout_attention.default, operands, (output,)))
        if gradient:
            pairs = zip(self._results, self._heads, strict=True)
            results = tuple(result or program.new_buffer(torch.float32, own.sizes) for result, own in pairs)
            backward = self._call(last, ours.dropout_attention_backward.default, (gradient, *operands), results)
            replacements[last] = [replace(backward, phase=self._earliest_backward_phase())]
        return replacements | {number: [] for number in self._left_unused(replacements)}

    def _first_backward(self) -> int:
        assert self._gradient is not None
        return min(self._members.intersection(self._uses.users[self._gradient.buffer]))

    def _earliest_backward_phase(self) -> Any:
        phases = {self._items[number].phase for number in self._members if number >= self._first_backward()}
        return next(phase for phase in ("forward", "input_grad", "weight_grad") if phase in phases)

    def _lasting_mask(self, program: Program, replacements: dict[int, list[Instruction]]) -> Ref | None:
        """Eager's backward pass does not read a mask that is added, so its owner is free to change it."""
        mask, uses = self._mask, self._uses
        if mask is None:
            return None
        masking = min(self._members.intersection(uses.users[mask.buffer]))
        if mask.buffer not in uses.given | uses.returned and uses.is_final(mask.buffer, masking):
            return mask
        copy = program.new_buffer(mask.dtype, mask.sizes)
        replacements[masking] = [self._call(masking, aten.clone.default, (mask, torch.contiguous_format), (copy,))]
        return copy

    def _call(self, number: int, op: Any, args: tuple[Any, ...], results: tuple[Ref, ...]) -> Instruction:
        return Instruction(op, args, results, (), self._items[number].phase, self._items[number].place)

    def _left_unused(self, replacements: dict[int, list[Instruction]]) -> set[int]:
        read = {ref.buffer for items in replacements.values() for item in items for ref in item.operands()}
        gone = set(self._members)
        for number in sorted(self._passed, reverse=True):
            buffer = self._items[number].target.buffer
            if buffer not in read | self._uses.returned and gone.issuperset(self._uses.users[buffer]):
                gone.add(number)
        return gone - self._members

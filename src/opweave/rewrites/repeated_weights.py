"""Rewrites for a weight that many small products use, as the steps of a recurrent cell do."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major, transposed
from opweave.rewrites.kernels import adds_a_row, is_float32
from opweave.rewrites.uses import Uses, with_replaced

aten, ours = torch.ops.aten, torch.ops.opweave
_FEWEST_USES = 4
_MOST_JOINED_ROWS = 256  # More gain little, keep more alive, and leave less to run beside the input gradients.
_MOST_ROWS_PACKED_FOR = 96  # A taller product hides the cost of packing by itself.


def merge_weight_gradients(program: Program) -> Program:
    """a'x + b'y + ... becomes one product of joined rows, and a sum of column sums one sum."""
    merger = _Merger(program.copy())
    for number in reversed(range(len(program.instructions))):
        merger.merge(number)
    return with_replaced(merger.program, merger.with_shared_joins()) if merger.replacements else program


class _Merger:
    def __init__(self, program: Program) -> None:
        self.program, self.items, self.uses = program, program.instructions, Uses(program)
        self.replacements: dict[int, list[Instruction]] = {}

    def merge(self, last: int) -> None:
        """`last` may end a running sum, ((a + b) + c) + d. Each run of its terms is merged where that run ends."""
        sums: list[int] = []
        terms: list[Ref] = []
        number: int | None = last
        while number is not None and number not in self.replacements and self._is_sum(number):
            sums.insert(0, number)
            earlier, later = self.items[number].args[:2]
            terms[:1] = [earlier, later]
            number = self._maker(earlier, number)
            if number is not None and self.items[number].results != (earlier,):
                break
        if len(terms) < _FEWEST_USES or not self.uses.is_final(terms[0].buffer, sums[0]):
            return
        factors = [self._factors(term, at, last) for term, at in zip(terms, [sums[0], *sums], strict=True)]
        for begin, end in self._runs(factors):
            self._replace_run(sums, terms, [part for part in factors[begin:end] if part], begin)
        for number in sums:
            self.replacements.setdefault(number, [self.items[number]])

    def _is_sum(self, number: int) -> bool:
        item = self.items[number]
        if item.op is not aten.add.Tensor or item.phase == "forward" or item.args[2] != 1 or not item.results[0]:
            return False
        kinds = {(ref.sizes, ref.dtype) if type(ref) is Ref else None for ref in (*item.args[:2], *item.results)}
        precise = item.results[0].dtype in (torch.float32, torch.float64)
        return precise and len(kinds) == 1 and item.args[0].buffer != item.args[1].buffer

    def _maker(self, ref: Ref, reader: int) -> int | None:
        return self.uses.maker.get(ref.buffer) if self.uses.only_feeds(ref.buffer, reader) else None

    def _factors(self, term: Ref, reader: int, last: int) -> tuple[Ref, ...] | None:
        """The matrices whose rows the term sums over: (a, x) for a'x, or (a,) for a's column sums."""
        if (number := self._maker(term, reader)) is None or not self.uses.can_wait(number, last, [reader]):
            return None
        item, made = self.items[number], self.items[number].results[0]
        if item.phase == "forward" or made is None or any(ref.dtype != term.dtype for ref in item.operands()):
            return None
        if item.place.unit != self.items[last].place.unit:
            return None
        if item.op is aten.mm.default and term in (made, transposed(made)):
            left, right = item.args if term == made else (transposed(item.args[1]), transposed(item.args[0]))
            small = right.sizes[0] * sum(term.sizes) < term.numel  # Joining copies less than adding would.
            return (transposed(left), right) if small else None
        if item.op is aten.sum.dim_IntList and len(item.args[0].sizes) == 2 and item.args[1] == [0]:
            return (item.args[0],) if term.numel == made.numel == term.sizes[-1] and term.is_dense else None
        return None

    def _runs(self, factors: list[tuple[Ref, ...] | None]) -> Iterator[tuple[int, int]]:
        begin = rows = 0
        for end, parts in enumerate([*factors, None]):
            first = factors[begin] if begin < len(factors) else None
            if not parts or not first or len(parts) != len(first) or rows + parts[0].sizes[0] > _MOST_JOINED_ROWS:
                if end - begin > 1:
                    yield begin, end
                begin, rows = end, 0
            rows += parts[0].sizes[0] if parts else 0

    def _replace_run(self, sums: list[int], terms: list[Ref], factors: list[tuple[Ref, ...]], begin: int) -> None:
        end = begin + len(factors)
        for number in (
            *(self.uses.maker[term.buffer] for term in terms[begin:end]),
            *sums[max(begin - 1, 0) : end - 1],
        ):
            self.replacements[number] = []
        closing = self.items[sums[end - 2]]
        model = self.items[self.uses.maker[terms[end - 1].buffer]]
        total, new = closing.results[0], self.replacements[sums[end - 2]]
        assert total is not None

        def compute(op: Any, args: tuple[Any, ...], result: Ref) -> Ref:
            new.append(Instruction(op, args, (result,), (), closing.phase, model.place))
            return result

        def joined(parts: tuple[Ref, ...]) -> Ref:
            sizes = (sum(part.sizes[0] for part in parts), parts[0].sizes[1])
            return compute(aten.cat.default, (list(parts), 0), self.program.new_buffer(total.dtype, sizes))

        matrices = [joined(parts) for parts in zip(*factors, strict=True)]
        share = self.program.new_buffer(total.dtype, total.sizes, total.strides) if begin else total
        if len(matrices) == 1:
            compute(
                aten.sum.dim_IntList,
                (matrices[0], [0], False, None),
                share._replace(sizes=(share.numel,), strides=(1,)),
            )
        elif share.has_strides(row_major(share.sizes)):
            compute(aten.mm.default, (transposed(matrices[0]), matrices[1]), share)
        else:
            compute(aten.mm.default, (transposed(matrices[1]), matrices[0]), transposed(share))
        if begin:
            new.append(replace(closing, args=(self.items[sums[begin - 1]].args[0], share, 1)))

    def with_shared_joins(self) -> dict[int, list[Instruction]]:
        """A layer's weights and biases join the same gradients."""
        first: dict[tuple[Ref, ...], tuple[int, Ref]] = {}
        same: dict[int, int] = {}
        replacements: dict[int, list[Instruction]] = {}
        for number, items in sorted(self.replacements.items()):
            replacements[number] = []
            for item in items:
                if item.op is aten.cat.default and (result := item.results[0]):
                    at, earlier = first.setdefault(tuple(item.args[0]), (number, result))
                    if earlier != result and all(self.uses.is_final(part.buffer, at) for part in item.args[0]):
                        same[result.buffer] = earlier.buffer
                        continue
                args = item.args_with(lambda ref: ref._replace(buffer=same.get(ref.buffer, ref.buffer)))
                replacements[number].append(replace(item, args=args))
        return replacements


def pack_repeated_weights(program: Program) -> Program:
    """Pack the weight once in each pass, and not once in each product."""
    products: dict[tuple[Ref, bool, str], list[int]] = defaultdict(list)
    for number, item in enumerate(program.instructions):
        if item.op is aten.mm.default or (item.op is aten.addmm.default and adds_a_row(item)):
            left, right = item.args[:2] if item.op is aten.mm.default else item.args[1:3]
            if is_float32(item) and left.sizes[0] <= _MOST_ROWS_PACKED_FOR and right.buffer in program.parameter_names:
                products[right, item.phase == "forward", item.place.unit].append(number)
    repeated = {key: numbers for key, numbers in products.items() if len(numbers) >= _FEWEST_USES}
    if not repeated:
        return program
    program, uses = program.copy(), Uses(program)
    replacements: dict[int, list[Instruction]] = {}
    for (weight, *_), numbers in repeated.items():
        if any(numbers[0] < writer < numbers[-1] for writer in uses.writers[weight.buffer]):
            continue
        packed = program.new_buffer(torch.float32, (ours.packed_floats(*weight.sizes),))
        for number in numbers:
            item = program.instructions[number]
            bias, left = (None, item.args[0]) if item.op is aten.mm.default else item.args[:2]
            args = (bias, left, packed, weight.sizes[1])
            replacements[number] = [replace(item, op=ours.packed_matmul.default, args=args, label=item.type)]
        first = program.instructions[numbers[0]]
        replacements[numbers[0]].insert(
            0, Instruction(ours.pack.default, (weight,), (packed,), (), first.phase, first.place)
        )
    return with_replaced(program, replacements)

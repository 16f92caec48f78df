"""Batch norm in training and group norm, forward and backward, as stages. They take any layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweave.ir.loops import DTYPES, TYPES
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import Domain
from opweave.rewrites.loops.reductions import suits_totals
from opweave.rewrites.loops.stage import NewBuffer, Stage, Store, stores_of
from opweave.rewrites.loops.terms import Term, arithmetic_type, loaded

aten = torch.ops.aten


class _Norm:
    """Its statistics have the dimensions `kept` of the source, and its weights the dimensions `channels`."""

    def __init__(self, source: Ref, kept: Sequence[int], channels: Sequence[int], new_buffer: NewBuffer) -> None:
        self._source, self._kept, self._channels, self._new_buffer = source, kept, channels, new_buffer
        self._domain, self._type = Domain.of(source), arithmetic_type(TYPES[source.dtype])
        self.size = math.prod(size for dim, size in enumerate(source.sizes) if dim not in kept)

    def _term(self, ref: Ref, dims: Sequence[int] | None = None) -> Term:
        return loaded(self._domain.access(ref, dims)).to(self._type)

    def _new(self, kind: str, dims: Sequence[int]) -> Ref:
        return self._new_buffer(DTYPES[kind], tuple(self._source.sizes[dim] for dim in dims))

    def _adding(self, dims: Sequence[int], *pairs: tuple[Ref, Term]) -> Stage:
        stores = [Store(self._domain.access(total, dims), term, is_total=True) for total, term in pairs]
        return Stage(self._domain.count, stores, private=[total for total, _ in pairs])

    def forward(
        self,
        affine: Sequence[Ref | None],
        eps: float,
        results: Sequence[Any],
        running: Sequence[Ref | None] = (None, None),
        momentum: float = 0.0,
        is_about_first: bool = False,
    ) -> list[Stage]:
        """If it `is_about_first`, the sums are of differences from each first element, so equal values give 0."""
        kept, x = self._kept, self._term(self._source)
        sums, squares, centre, scale = (self._new(kind, kept) for kind in ("f64", "f64", self._type, self._type))
        if self.size == 1 or not suits_totals(sums.numel, self.size):
            return []
        places = Domain.of(sums)
        access = places.access
        mean, variance = (loaded(access(total)) / self.size for total in (sums, squares))
        summed = x
        if is_about_first:
            sizes, strides = (tuple(own[dim] for dim in kept) for own in (self._source.sizes, self._source.strides))
            first = self._source._replace(sizes=sizes, strides=strides)
            summed, mean = x - self._term(first, kept), mean + loaded(access(first))
        inverse_deviation, unbiased = 1 / (variance + eps).apply("sqrt"), loaded(access(squares)) / (self.size - 1)
        followed = [
            (ref, value * momentum + loaded(access(ref)).to("f64") * (1 - momentum))
            for ref, value in zip(running, (mean, unbiased), strict=True)
            if ref
        ]
        statistics = (scale, inverse_deviation), (results[1], mean), (results[2], inverse_deviation), *followed
        centred, (weight, bias) = x - self._term(centre, kept), affine
        factor = self._term(scale, kept) * (self._term(weight, self._channels) if weight else 1)
        result = centred * factor + self._term(bias, self._channels) if bias else centred * factor
        return [
            self._adding(kept, (sums, summed)),
            Stage(places.count, [Store(access(centre), mean)], private=[centre]),
            self._adding(kept, (squares, centred * centred)),
            Stage(places.count, stores_of(access, *statistics), private=[scale]),
            Stage(self._domain.count, [Store(self._domain.access(results[0]), result)]),
        ]

    def backward(
        self, after: Ref, mean: Ref, inverse_deviation: Ref, weight: Ref | None, results: Sequence[Any]
    ) -> list[Stage]:
        """The sums are first taken for each cell, which has one mean and one weight."""
        kept, channels, (of_source, of_weight, of_bias) = self._kept, self._channels, results
        cell_dims = sorted({*kept, *channels})
        sums, products = self._new("f64", cell_dims), self._new("f64", cell_dims)
        if self.size == 1 or not suits_totals(sums.numel, self._source.numel // sums.numel):
            return []
        gradient, scale = self._term(after), self._term(inverse_deviation, kept)
        normalised = (self._term(self._source) - self._term(mean, kept)) * scale
        cells = Domain.of(sums)

        def by_cell(ref: Ref, dims: Sequence[int] = channels) -> Ref:
            return cells.access(ref, [cell_dims.index(dim) for dim in dims])

        own_sum, own_product = loaded(cells.access(sums)), loaded(cells.access(products))
        adding = self._adding(cell_dims, (sums, gradient), (products, gradient * normalised))
        totals = stores_of(by_cell, (of_weight, own_product), (of_bias, own_sum), is_total=True)
        if not of_source:
            return [adding, Stage(cells.count, totals)]
        offset, tilt = self._new(self._type, kept), self._new(self._type, kept)
        share = (loaded(by_cell(weight)).to("f64") if weight else own_sum.like(1)) / self.size
        totals += [
            Store(by_cell(offset, kept), own_sum * share, True),
            Store(by_cell(tilt, kept), own_product * share, True),
        ]
        weighted = gradient * self._term(weight, channels) if weight else gradient
        result = (weighted - self._term(offset, kept) - normalised * self._term(tilt, kept)) * scale
        return [
            adding,
            Stage(cells.count, totals, private=[offset, tilt]),
            Stage(self._domain.count, [Store(self._domain.access(of_source), result)]),
        ]


def _batch_norm(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    source, weight, bias, running_mean, running_variance, is_training, momentum, eps = instruction.args
    if not is_training:
        return []
    norm = _Norm(source, [1], [1], new_buffer)
    return norm.forward((weight, bias), eps, instruction.results, (running_mean, running_variance), momentum)


def _batch_norm_backward(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    after, source, weight, _, _, mean, inverse_deviation, is_training = instruction.args[:8]
    if not is_training:
        return []
    return _Norm(source, [1], [1], new_buffer).backward(after, mean, inverse_deviation, weight, instruction.results)


def _in_groups(ref: Any, groups: int) -> Any:
    """Of an image, a vector of channels or None: its channels become two dimensions."""
    if ref is None:
        return None
    dim = 0 if len(ref.sizes) == 1 else 1
    members, stride = ref.sizes[dim] // groups, ref.strides[dim]
    return ref._replace(
        sizes=(*ref.sizes[:dim], groups, members, *ref.sizes[dim + 1 :]),
        strides=(*ref.strides[:dim], members * stride, stride, *ref.strides[dim + 1 :]),
    )


def _group_norm(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    groups, eps = instruction.args[-2:]
    source, weight, bias, result = (_in_groups(ref, groups) for ref in (*instruction.args[:3], instruction.target))
    norm, results = _Norm(source, [0, 1], [1, 2], new_buffer), (result, *instruction.results[1:])
    return norm.forward((weight, bias), eps, results, is_about_first=source.dtype is torch.float64)


def _group_norm_backward(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    after, source, mean, inverse_deviation, weight, *_, groups, _ = instruction.args
    after, source, weight, *results = (_in_groups(ref, groups) for ref in (after, source, weight, *instruction.results))
    return _Norm(source, [0, 1], [1, 2], new_buffer).backward(after, mean, inverse_deviation, weight, results)


CHANNEL_NORMS: dict[Any, Callable[[Instruction, NewBuffer], list[Stage]]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_group_norm.default: _group_norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
}

"""Sums, means and maxima, softmax and layer norm, forward and backward, as stages."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opweave.ir.loops import TYPES
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import Domain, value_now
from opweave.rewrites.loops.stage import NewBuffer, Stage, Store, stores_of
from opweave.rewrites.loops.terms import Term, arithmetic_type, loaded, row_max, row_sum, where

aten = torch.ops.aten
_FEW_TOTALS, _TERMS_FOR_EACH_TOTAL = 4096, 32


class Rows:
    """A tensor as rows that run along some of its dimensions."""

    def __init__(self, ref: Ref, dims: Sequence[int] | None) -> None:
        rank = len(ref.sizes)
        self.along = sorted({dim % rank for dim in dims}) if dims and rank else list(range(rank))
        self.across = [dim for dim in range(rank) if dim not in self.along]
        self.domain = Domain.of(ref, self.along)
        self.size = math.prod(ref.sizes[dim] for dim in self.along)
        self.type = arithmetic_type(TYPES[ref.dtype])

    def term(self, ref: Ref) -> Term:
        return loaded(self.domain.access(ref)).to(self.type)

    def mean(self, x: Term) -> Term:
        return (row_sum(x) / self.size).to(self.type)

    def stages(self, *stores: Store) -> list[Stage]:
        return [Stage(self.domain.count, list(stores), self.size)]

    def giving(self, instruction: Instruction, result: Term) -> list[Stage]:
        return self.stages(Store(self.domain.access(instruction.target), result))


def suits_totals(count: int, terms_in_each: int) -> bool:
    """Each thread has totals of its own, which must stay small beside its work."""
    return value_now(count) <= _FEW_TOTALS or value_now(terms_in_each) >= _TERMS_FOR_EACH_TOTAL


def summed(
    domain: Domain, dims: Sequence[int], term: Term, target: Ref, divisor: int | None, new_buffer: NewBuffer
) -> list[Stage]:
    """`dims` are those of the domain that `target` has."""
    if divisor is None:
        return [Stage(domain.count, [Store(domain.access(target, dims), term, is_total=True)])]
    sums, places = new_buffer(torch.float64, target.sizes)._replace(strides=target.strides), Domain.of(target)
    adding = Stage(domain.count, [Store(domain.access(sums, dims), term, is_total=True)], private=[sums])
    return [adding, Stage(places.count, [Store(places.access(target), loaded(places.access(sums)) / divisor)])]


def _kept_dims(rows: Rows, target: Ref) -> Sequence[int]:
    rank = len(rows.domain.sizes)
    return range(rank) if len(target.sizes) == rank else rows.across


def _sum(instruction: Instruction, new_buffer: NewBuffer, is_mean: bool = False) -> list[Stage]:
    source, target = instruction.args[0], instruction.target
    if target.dtype is not source.dtype:
        return []
    rows = Rows(source, instruction.args[1] if len(instruction.args) > 2 else None)
    domain, dims = Domain.of(source), _kept_dims(rows, target)
    is_along_rows = domain.access(source) == rows.domain.access(source)
    if is_along_rows and target.numel != 1:
        x = rows.term(source)
        return rows.stages(Store(rows.domain.access(target, dims), rows.mean(x) if is_mean else row_sum(x)))
    if not suits_totals(target.numel, rows.size):
        return []
    return summed(domain, dims, loaded(domain.access(source)), target, rows.size if is_mean else None, new_buffer)


def _has_nan(x: Term) -> Term:
    return row_max(x.is_nan.to(x.type)) > 0


def _amax(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    source, target = instruction.args[0], instruction.target
    rows = Rows(source, instruction.args[1])
    x = rows.term(source)
    return rows.stages(
        Store(rows.domain.access(target, _kept_dims(rows, target)), where(_has_nan(x), math.nan, row_max(x)))
    )


def _softmax(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    source, dim = instruction.args[:2]
    if instruction.target.dtype is not source.dtype:
        return []
    rows = Rows(source, [dim])
    x = rows.term(source)
    largest = row_max(x)
    power = (x - largest).apply("exp")
    total = row_sum(power).to(rows.type)
    if instruction.op is aten._log_softmax.default:
        return rows.giving(instruction, x - largest - total.apply("log"))
    result = power * (1 / total)
    if instruction.op is aten._safe_softmax.default:
        result = where(largest.equals(-math.inf) & ~_has_nan(x), 0, result)
    return rows.giving(instruction, result)


def _softmax_backward(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    rows = Rows(instruction.args[1], [instruction.args[2]])
    gradient, output = map(rows.term, instruction.args[:2])
    if instruction.op is aten._log_softmax_backward_data.default:
        return rows.giving(instruction, gradient - output.apply("exp") * row_sum(gradient))
    return rows.giving(instruction, output * (gradient - row_sum(gradient * output)))


def _layer_norm(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    source, shape, weight, bias, eps = instruction.args
    rows = Rows(source, range(-len(shape), 0))
    x = rows.term(source)
    mean = rows.mean(x)
    if rows.type == "f64":  # Its sum has no spare bits, and the mean of equal values must be exact, as eager's is.
        largest = row_max(x)
        mean = largest + rows.mean(x - largest)
    centred = x - mean
    inverse_deviation = 1 / (rows.mean(centred * centred) + eps).apply("sqrt")
    result = centred * inverse_deviation
    result = result * rows.term(weight) if weight else result
    result = result + rows.term(bias) if bias else result
    terms = result, mean, inverse_deviation
    return rows.stages(*stores_of(rows.domain.access, *zip(instruction.results, terms, strict=True)))


def _layer_norm_backward(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    after, source, shape, mean, inverse_deviation, weight = instruction.args[:6]
    rows = Rows(source, range(-len(shape), 0))
    if rows.size == 1:  # The weight's gradient is then nothing but rounding.
        return []
    gradient, scale = rows.term(after), rows.term(inverse_deviation)
    normalised = (rows.term(source) - rows.term(mean)) * scale
    weighted = gradient * rows.term(weight) if weight else gradient
    of_input = (weighted - rows.mean(weighted) - normalised * rows.mean(weighted * normalised)) * scale
    of_source, of_weight, of_bias = instruction.results
    totals = stores_of(rows.domain.access, (of_weight, gradient * normalised), (of_bias, gradient), is_total=True)
    return rows.stages(*stores_of(rows.domain.access, (of_source, of_input)), *totals)


# For float tensors. Each may return no stages, if it has no form for these arguments.
REDUCTIONS: dict[Any, Callable[[Instruction, NewBuffer], list[Stage]]] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), partial(_sum, is_mean=True)),
    aten.amax.default: _amax,
    **dict.fromkeys((aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default), _softmax),
    **dict.fromkeys((aten._softmax_backward_data.default, aten._log_softmax_backward_data.default), _softmax_backward),
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
}

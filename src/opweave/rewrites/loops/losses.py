"""Losses and their gradients, as stages."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from opweave.ir.loops import TYPES
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import Domain
from opweave.rewrites.loops.reductions import Rows, summed
from opweave.rewrites.loops.stage import NewBuffer, Stage, Store
from opweave.rewrites.loops.terms import Term, arithmetic_type, checked, loaded, row_sum, where

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # PyTorch's kinds of reduction.
_BAD_TARGET = "Target {} is out of bounds."


def _squared_error(x: Term, target: Term) -> Term:
    return (x - target) * (x - target)


def _logistic_error(x: Term, target: Term, weight: Term | None, positive_weight: Term | None) -> Term:
    log_sigmoid = where(x > 0, 0, x) - (-abs(x)).apply("exp").apply("log1p")
    if positive_weight is not None:
        log_sigmoid *= (positive_weight - 1) * target + 1
    error = (1 - target) * x - log_sigmoid
    return error if weight is None else error * weight


def _pairwise(formula: Callable[..., Term], instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    *operands, reduction = instruction.args
    x, result = operands[0], instruction.target
    if any(ref.dtype is not result.dtype for ref in instruction.operands()) or operands[1].sizes != x.sizes:
        return []
    rows = Rows(x, None)
    domain, errors = rows.domain, formula(*(ref and rows.term(ref) for ref in operands))
    if reduction == _NONE:
        return [Stage(domain.count, [Store(domain.access(result), errors)])]
    return summed(domain, (), errors, result, domain.count if reduction == _MEAN else None, new_buffer)


def _squared_error_backward(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    *operands, reduction = instruction.args
    rows = Rows(instruction.target, None)
    gradient, x, target = map(rows.term, operands)
    scale = (2 / gradient.to("f64").like(operands[1].numel if reduction == _MEAN else 1)).to(rows.type)
    return [Stage(rows.domain.count, [Store(rows.domain.access(instruction.target), (x - target) * scale * gradient)])]


class _Labels(NamedTuple):
    """For each row of scores."""

    counts: Term
    weight: Term  # 0 if it does not count.
    is_chosen: Term  # For each score.

    @classmethod
    def of(cls, rows: Rows, labels: Ref, weights: Ref | None, ignored: int) -> "_Labels":
        label = loaded(rows.domain.access(labels, rows.across))
        counts = ~label.equals(ignored)
        label = checked(~counts | ((label >= 0) & (label < rows.size)), label)
        counts = ~label.equals(ignored)  # Of the checked label, so that nothing is read before the check.
        weight = counts.to(rows.type)
        if weights:
            first = rows.domain.access(weights._replace(sizes=(), strides=()))
            weight = where(counts, loaded(first, where(counts, label, 0) * weights.strides[-1]).to(rows.type), 0)
        return cls(counts, weight, counts & Term("column", "i64").equals(label))


def _suit_rows(scores: Ref, labels: Ref) -> bool:
    return len(scores.sizes) == 2 and scores.sizes[1] != 1 and labels.dtype is torch.int64


def _negative_log_likelihood(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    scores, labels, weights, reduction, ignored = instruction.args
    if not _suit_rows(scores, labels):
        return []
    rows, one = Rows(scores, [1]), Domain((), ())
    loss, total_weight = instruction.results
    assert loss and total_weight
    own = _Labels.of(rows, labels, weights, ignored)
    of_row = where(own.counts, -row_sum(where(own.is_chosen, rows.term(scores), 0)).to(rows.type) * own.weight, 0)
    count, access = rows.domain.count, rows.domain.access
    if reduction == _NONE:
        choosing = Stage(count, [Store(access(loss, rows.across), of_row)], rows.size, _BAD_TARGET)
        return [choosing, Stage(1, [Store(one.access(total_weight), of_row.like(0))])]
    losses, weighing = new_buffer(torch.float64, ()), new_buffer(torch.float64, ())
    totals = [Store(access(losses), of_row, True, True), Store(access(weighing), own.weight, True, True)]
    result = loaded(losses) / loaded(weighing) if reduction == _MEAN else loaded(losses)
    ending = Stage(1, [Store(one.access(loss), result), Store(one.access(total_weight), loaded(weighing))])
    return [Stage(count, totals, rows.size, _BAD_TARGET, [losses, weighing]), ending]


def _negative_log_likelihood_backward(instruction: Instruction, _: NewBuffer) -> list[Stage]:
    after, scores, labels, weights, reduction, ignored, total_weight = instruction.args
    if not _suit_rows(scores, labels):
        return []
    rows = Rows(instruction.target, [1])
    own = _Labels.of(rows, labels, weights, ignored)
    kind = arithmetic_type(TYPES[after.dtype])
    gradient = loaded(rows.domain.access(after, rows.across if reduction == _NONE else None)).to(kind)
    gradient = gradient / rows.term(total_weight) if reduction == _MEAN else gradient
    result = Store(rows.domain.access(instruction.target), where(own.is_chosen, -gradient * own.weight, 0))
    return [Stage(rows.domain.count, [result], rows.size, _BAD_TARGET)]


LOSSES: dict[Any, Callable[[Instruction, NewBuffer], list[Stage]]] = {
    aten.mse_loss.default: partial(_pairwise, _squared_error),
    aten.mse_loss_backward.default: _squared_error_backward,
    aten.binary_cross_entropy_with_logits.default: partial(_pairwise, _logistic_error),
    aten.nll_loss_forward.default: _negative_log_likelihood,
    aten.nll_loss_backward.default: _negative_log_likelihood_backward,
}

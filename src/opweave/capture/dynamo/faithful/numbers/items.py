"""Lets `.item()` stay in the graph while its value is only logged. The value itself is read after the graph.

So nothing that depends on it may steer the function, and that includes raising an error. Any other use waits for the
value at a graph break.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.variables import BuiltinVariable, TensorVariable

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, example_of, is_in_subgraph
from opweave.capture.dynamo.faithful.numbers.terms import Applied, Given
from opweave.capture.dynamo.faithful.numbers.variable import NumberVariable, Operand, computed, operand_of
from opweave.capture.dynamo.faithful.restarts import depart_if_needed
from opweave.capture.errors import MAY_RAISE_ON_AN_ITEM

_NEVER_RAISE = frozenset(
    {
        *(operator.add, operator.sub, operator.mul, operator.iadd, operator.isub, operator.imul),
        *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(operator.neg, operator.pos, operator.not_, abs, float, bool, min, max, sum),
        *(math.isnan, math.isinf, math.isfinite, math.fabs, math.tanh),
        *(np.mean, np.sum, np.std, np.var, np.median, np.min, np.max, np.exp, np.log, np.sqrt, np.abs),
        *(np.isnan, np.isinf, np.isfinite, np.float64),
    }
)
_TEXTS = frozenset({str, repr, format, str.format, operator.add, operator.iadd})
_POWERS = frozenset({operator.pow, operator.ipow, pow, math.pow})
_MOST_DIGITS = 300  # A float has 308.
_FIELD = re.compile(r"%[^a-zA-Z%]*([a-zA-Z%])")
_DIVISIONS = frozenset(
    {operator.truediv, operator.floordiv, operator.mod, operator.itruediv, operator.ifloordiv, operator.imod}
)


def never_raises(function: Callable[..., Any], operands: Sequence[Operand]) -> bool:
    """For any values from `.item()`. What this needs of the other operands is guarded."""
    values = [operand.value for operand in operands]
    if function is operator.mod and type(values[0]) is str:
        return operands[0].is_fixed and _fit_their_fields(values[0], operands[1:])
    if function in _TEXTS and (function not in _NEVER_RAISE or all(type(value) is str for value in values)):
        return all(operand.has_known_type for operand in operands)
    if not all(type(value) in (bool, int, float, np.float64) for value in values):
        return False
    if not all(_holds(_fits_a_float, operand) for operand in operands if not operand.item_calls):
        return False
    if function in _DIVISIONS:
        return not operands[-1].item_calls and _holds(bool, operands[-1])
    if function in _POWERS and len(operands) == 2:
        return operands[1].is_fixed and _is_a_safe_power(operands[0], values[1])
    if function is math.sqrt:
        return _is_a_safe_power(operands[0], 0.5)
    if function is round and len(operands) == 2:
        return operands[1].is_fixed and values[1] >= 0
    if function in (int, round):
        return operands[0].has_known_type and not isinstance(values[0], float)
    return function in _NEVER_RAISE


def _is_a_safe_power(base: Operand, exponent: float) -> bool:
    """Neither complex nor too large, as when the norms of gradients are squared, summed, and their root is taken."""
    is_real = exponent % 1 == 0 or not base.may_be_negative
    return exponent > 0 and is_real and (exponent <= 1 or math.log10(max(base.largest, 1)) * exponent < _MOST_DIGITS)


def _fit_their_fields(template: str, operands: Sequence[Operand]) -> bool:
    """`%d` raises for a NaN."""
    kinds = [kind for kind in _FIELD.findall(template) if kind != "%"]
    return len(kinds) == len(operands) and all(
        kind in "fFeEgGsr" or (operand.has_known_type and isinstance(operand.value, int))
        for kind, operand in zip(kinds, operands, strict=True)
    )


def _bounds_of(function: Callable[..., Any], operands: Sequence[Operand]) -> tuple[float, bool]:
    """The result's `largest` and `may_be_negative`."""
    if not all(isinstance(operand.value, int | float) for operand in operands):
        return math.inf, True
    sizes = [abs(operand.value) if operand.is_fixed else operand.largest for operand in operands]
    any_negative = any(operand.value < 0 if operand.is_fixed else operand.may_be_negative for operand in operands)
    if function in (operator.add, operator.iadd, sum, min, max, float):
        return sum(sizes), any_negative
    if function is abs:
        return sizes[0], False
    if function in _POWERS:
        return sizes[0] ** sizes[1], any_negative and sizes[1] % 2 != 0
    return math.inf, True


def computed_later(function: Callable[..., Any], call: Callable[..., Any], operands: Sequence[Operand]) -> Any:
    """`call(*operands)` calls the function, which `never_raises`."""
    item_calls = frozenset().union(*(operand.item_calls for operand in operands))
    try:
        with np.errstate(all="ignore"):
            example = call(*(operand.value for operand in operands))
    except Exception:  # The types do not fit, which Python is to say.
        raise DepartureError(MAY_RAISE_ON_AN_ITEM) from None
    is_type_open = function in (min, max) and len({type(operand.value) for operand in operands}) > 1
    has_known_type = not is_type_open and all(operand.has_known_type for operand in operands)
    term = Applied(call, tuple(operand.term for operand in operands))
    return NumberVariable(Operand(term, example, item_calls, has_known_type, *_bounds_of(function, operands)))


def _holds(condition: Callable[[Any], bool], operand: Operand) -> bool:
    return bool(operand_of(computed(condition, [operand])).fix())


def _fits_a_float(number: Any) -> bool:
    return type(number) is not int or abs(number) < 2**63


def _read_number(tx: Any, tensor: Any) -> NumberVariable:
    example = example_of(tensor)
    has_one_number = all(type(size) is int and size == 1 for size in example.shape) and not example.is_complex()
    if not has_one_number or is_in_subgraph(tx):
        raise DepartureError("it calls .item()")
    place = tx.f_code, tx.current_instruction.offset
    depart_if_needed(place, tx)
    copy = tensor.call_method(tx, "detach", [], {}).call_method(tx, "clone", [], {})  # It may be changed later.
    one = True if example.dtype is torch.bool else 1.0 if example.is_floating_point() else 1
    largest = torch.finfo(example.dtype).max if example.is_floating_point() else 2.0**64
    return NumberVariable(Operand(Applied(torch.Tensor.item, (Given(copy),)), one, frozenset([place]), largest=largest))


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name != "item" or args or kwargs:
        return original(tensor, tx, name, args, kwargs)
    return _read_number(tx, tensor)


def _call_builtin(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if builtin.fn in (float, int) and len(args) == 1 and type(args[0].realize()) is TensorVariable:
        return builtin.call_function(tx, [_read_number(tx, args[0])], kwargs)
    return original(builtin, tx, args, kwargs)


OVERRIDES: tuple[Override, ...] = (
    (TensorVariable, "call_method", _call_tensor_method),
    (BuiltinVariable, "call_function", _call_builtin),
)

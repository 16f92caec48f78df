"""Takes arithmetic on changing numbers away from Dynamo, whose symbols would give other values, types and errors."""

import bisect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch._dynamo import symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase, compare_op_handlers
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable
from torch._dynamo.variables.functions import PolyfilledFunctionVariable, SkipFunctionVariable
from torch._dynamo.variables.lists import BaseListVariable, RangeVariable, TupleVariable
from torch._dynamo.variables.misc import NumpyVariable, StringFormatVariable
from torch._dynamo.variables.tensor import supported_comparison_ops
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, function_behind, inline
from opweave.capture.dynamo.faithful.numbers.items import computed_later, never_raises
from opweave.capture.dynamo.faithful.numbers.sizes import is_exact_on_symbols, operand_for_size
from opweave.capture.dynamo.faithful.numbers.variable import (
    NumberVariable,
    Operand,
    computed,
    fixed,
    is_scalar,
    operand_of,
)
from opweave.capture.errors import COMPUTES_WITH_AN_ITEM, MAY_RAISE_ON_AN_ITEM

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "not", "index")
_OPERATORS = [getattr(operator, f"__{name}__") for name in (*_BINARY, *_OTHERS, *(f"i{name}" for name in _BINARY))]
_SUMMARIES = [min, max, sum, math.prod, math.fsum, np.mean, np.sum, np.prod, np.std, np.var, np.median, np.min, np.max]
_SUMMARIES += [bisect.bisect_left, bisect.bisect_right]
_PURE = [
    *(*_OPERATORS, *_SUMMARIES, *filter(callable, vars(math).values()), operator.is_, operator.is_not, operator.truth),
    *(abs, round, divmod, pow, int, float, bool, str, repr, format, str.format),
    *(np.clip, np.round, np.isclose, np.float16, np.float32, np.float64, np.int32, np.int64),
]
_PURE_IDS, _SUMMARY_IDS = frozenset(map(id, _PURE)), frozenset(map(id, _SUMMARIES))


@dataclass(frozen=True)
class _Call:
    """Takes the operands in one row, and gives them to the function as the user's code did."""

    function: Callable[..., Any]
    listed: int | None  # How many of the first are the items of one list.
    keywords: tuple[str, ...]

    def __call__(self, *operands: Any) -> Any:
        count = len(operands) - len(self.keywords)
        args, kwargs = operands[:count], dict(zip(self.keywords, operands[count:], strict=True))
        if self.listed is not None:
            args = (list(args[: self.listed]), *args[self.listed :])
        return self.function(*args, **kwargs)


def _call_function(original: Any, variable: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    function: Any = getattr(variable, "fn", None) or getattr(variable, "value", None)
    if id(function) not in _PURE_IDS and not isinstance(function, np.ufunc):
        return original(variable, tx, args, kwargs)
    if function in (operator.is_, operator.is_not) and any(arg.is_constant_none() for arg in args):
        return original(variable, tx, args, kwargs)
    if function in (min, max) and len(args) == 1 and not args[0].is_tensor() and not kwargs:
        args = [inline(tx, _as_list, args[0])]
    items = [item.realize() for item in (*args, *kwargs.values())]
    listed = None
    if id(function) in _SUMMARY_IDS and args and isinstance(items[0], BaseListVariable):
        listed = len(items[0].items)
        items[:1] = [item.realize() for item in items[0].items]
    if function in (min, max) and any(item.is_tensor() for item in items):
        raise DepartureError(f"Python's {function.__name__}() branches on a tensor's value")  # Dynamo would clamp.
    if not _is_for_python(variable, function, items):
        return original(variable, tx, args, kwargs)
    call = function if listed is None and not kwargs else _Call(function, listed, tuple(kwargs))
    return _result_of(function, call, [_operand(tx, item) for item in items])


def _is_for_python(variable: Any, function: Any, items: Sequence[Any]) -> bool:
    if not items or not all(is_scalar(item) or type(item) is SymNodeVariable for item in items):
        return False
    if isinstance(variable, NumpyVariable) or any(type(item) is NumberVariable for item in items):
        return True
    if all(type(item) is ConstantVariable for item in items):
        return False
    numbers = [item.sym_num if type(item) is SymNodeVariable else item.value for item in items]
    return not is_exact_on_symbols(function, numbers)


def _operand(tx: Any, variable: Any) -> Operand:
    return operand_for_size(tx, variable) if type(variable) is SymNodeVariable else operand_of(variable)


def _result_of(function: Any, call: Callable[..., Any], operands: Sequence[Operand]) -> Any:
    late = [operand for operand in operands if operand.item_calls]
    if not late:
        return computed(call, operands)
    if never_raises(function, operands):
        return computed_later(function, call, operands)
    # Dynamo gives up a whole function for a graph break in one of its loops, which is worth a warning.
    is_in_loop = InstructionTranslator.current_tx().maybe_has_backedge()
    reason = COMPUTES_WITH_AN_ITEM if is_in_loop else MAY_RAISE_ON_AN_ITEM
    if function in _OPERATORS:  # Dynamo cannot resume after one.
        late[0].wait(reason)
    raise DepartureError(reason)


def _as_list(items: Any) -> list[Any]:
    return list(items)


def _call_builtin(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    index = args[1].realize() if builtin.fn is operator.getitem else None
    if type(index) is NumberVariable and not np.issubdtype(index.python_type(), np.integer):
        args = [args[0], ConstantVariable.create(index.evaluate_expr())]  # Dynamo would take it for a position.
    if builtin.fn is operator.mod and is_scalar(args[0]) and type(operand_of(args[0]).value) is str:
        return _fill_in(original, builtin, tx, *args)
    return _call_function(original, builtin, tx, args, kwargs)


def _fill_in(original: Any, builtin: Any, tx: Any, template: Any, values: Any) -> Any:
    """`template % values`"""
    if template.is_python_constant() and values.is_python_constant():
        return original(builtin, tx, [template, values], {})
    items = [item.realize() for item in (values.items if type(values.realize()) is TupleVariable else [values])]
    if not all(is_scalar(item) or type(item) is SymNodeVariable for item in items):
        raise DepartureError("it formats something other than numbers and texts with %")
    return _result_of(operator.mod, _filled_in, [_operand(tx, item) for item in (template.realize(), *items)])


def _filled_in(template: str, *values: Any) -> str:
    return template % values


def _contains(original: Any, tx: Any, container: Any, item: Any) -> Any:
    is_literal = container.source is None or type(container.realize()) is RangeVariable
    if not (is_literal and isinstance(item.realize(), SymNodeVariable) and container.is_python_constant()):
        found = original(tx, container, item)
        return ConstantVariable.create(bool(found.value)) if type(found) is ConstantVariable else found  # Not 1 or 0.
    return computed(operator.contains, [fixed(container.as_python_constant()), _operand(tx, item.realize())])


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    """The name of an attribute must be a constant."""
    called = function_behind(function)
    takes_a_name = any(called is known for known in (getattr, hasattr, setattr, delattr)) and len(args) > 1
    if takes_a_name and type(name := args[1].realize()) is NumberVariable:
        args = [args[0], ConstantVariable.create(name.evaluate_expr()), *args[2:]]
    original(tx, function, args, kwargs)


def _format_value(original: Any, tx: Any, specification: Any, flags: int) -> None:
    """One field of an f-string."""
    if not isinstance(tx.stack[-1].realize(), SymNodeVariable):
        return original(tx, specification, flags)  # type: ignore[no-any-return]
    value = tx._convert_value(tx.pop(), flags & 3)
    text = BuiltinVariable(format).call_function(tx, [value, specification], {})
    tx.push(text if text.is_python_constant() else StringFormatVariable("{}", [text], {}))


def _join_fields(original: Any, template: str, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or all(arg.is_python_constant() for arg in args) or not all(map(is_scalar, args)):
        return original(template, args, kwargs)
    return _result_of(str.format, str.format, [fixed(template), *map(operand_of, args)])


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tx, args, kwargs: BuiltinVariable(function).call_function(tx, args, kwargs)


# Dynamo's own table holds methods that were bound before any override.
COMPARISONS = compare_op_handlers | {name: _comparison(function) for name, function in supported_comparison_ops.items()}
OVERRIDES: tuple[Override, ...] = (
    (BuiltinVariable, "call_function", _call_builtin),
    (TorchInGraphFunctionVariable, "call_function", _call_function),
    (PolyfilledFunctionVariable, "call_function", _call_function),
    (SkipFunctionVariable, "call_function", _call_function),
    (NumpyVariable, "call_function", _call_function),
    (InstructionTranslatorBase, "_format_value", _format_value),
    (StringFormatVariable, "create", _join_fields),
    (InstructionTranslatorBase, "call_function", _call),
)
if hasattr(symbolic_convert, "generic_contains"):  # Older releases take the item for a constant, and guard it.
    OVERRIDES += ((symbolic_convert, "generic_contains", _contains),)

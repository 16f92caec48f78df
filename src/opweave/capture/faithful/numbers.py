"""Lets Python's numbers change from call to call without a new trace, and lets `.item()` stay in the graph."""

import math
from typing import Any

import numpy as np
import torch
from torch._dynamo.source import is_from_defaults
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ListVariable, SymNodeVariable, TensorVariable, builder

from opweave.capture import effects
from opweave.capture.faithful.departure import (
    Args,
    DepartureError,
    Kwargs,
    Override,
    add_node,
    example_of,
    is_in_subgraph,
)
from opweave.capture.faithful.restarts import Break, depart_if_needed

_SCHEDULE_FUNCTIONS = (math.exp, math.expm1, math.log, math.log1p, math.log10, math.pow)
_SUMMARIES = (np.mean, np.sum, np.std, np.min, np.max)


def _is_constant_integer(_: Any, value: int, source: Any) -> bool:
    """Dynamo would trace again for every value of a module's or a global counter."""
    return bool(is_from_defaults(source))


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    """Dynamo has no symbolic form of these functions, and would fix their argument's value."""
    called: Any = getattr(function.realize(), "value", None)
    is_schedule = any(called is known for known in _SCHEDULE_FUNCTIONS) and not kwargs and not is_in_subgraph(tx)
    if (is_schedule and any(isinstance(arg.realize(), SymNodeVariable) for arg in args)) or _sums_up_a_log(
        called, args, kwargs
    ):
        tx.push(_unknown_number(tx, add_node(tx, called, *(arg.as_proxy() for arg in args)), torch.float64))
    else:
        original(tx, function, args, kwargs)


def _sums_up_a_log(called: Any, args: Args, kwargs: Kwargs) -> bool:
    """As `np.mean(losses)` does, for floats from `.item()`."""
    if not any(called is known for known in _SUMMARIES) or kwargs or len(args) != 1:
        return False
    items = args[0].items if isinstance(args[0].realize(), ListVariable) else []  # type: ignore[attr-defined]
    return bool(items) and all(isinstance(item, SymNodeVariable) and item.python_type() is float for item in items)


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name != "item":
        return original(tensor, tx, name, args, kwargs)
    example = example_of(tensor)
    has_one_number = all(type(size) is int and size == 1 for size in example.shape) and not example.is_complex()
    if not has_one_number or is_in_subgraph(tx):
        raise DepartureError("it calls .item()")
    depart_if_needed(Break.AT_ITEMS, tx)
    return _unknown_number(tx, add_node(tx, effects.read_number, tensor.as_proxy()), example.dtype)


def _unknown_number(tx: Any, proxy: Any, dtype: torch.dtype) -> Any:
    """A branch on it is a graph break."""
    shapes = tx.output.shape_env
    with shapes.ignore_fresh_unbacked_symbols():
        if dtype is torch.bool:
            symbol = shapes.create_unbacked_symbool()
        else:
            symbol = shapes.create_unbacked_symfloat() if dtype.is_floating_point else shapes.create_unbacked_symint()
    return SymNodeVariable.create(tx, proxy, symbol)


OVERRIDES: tuple[Override, ...] = (
    (builder, "is_int_specialization_case", _is_constant_integer),
    (InstructionTranslatorBase, "call_function", _call),
)
ITEM_OVERRIDES: tuple[Override, ...] = ((TensorVariable, "call_method", _call_tensor_method),)

"""The arithmetic on tensor sizes that may stay symbolic, and how Python gets a size for any other."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from opweave.capture.dynamo.faithful.departure import DepartureError
from opweave.capture.dynamo.faithful.numbers.terms import Applied, Given
from opweave.capture.dynamo.faithful.numbers.variable import Operand, fixed, remembered
from opweave.ir.sizes import function_of_lengths

_EXACT = frozenset(
    {
        *(operator.add, operator.sub, operator.mul, operator.iadd, operator.isub, operator.imul),
        *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        *(operator.neg, operator.pos, operator.not_, abs, int, bool, min, max, sum, math.prod),
    }
)
_DIVISIONS = frozenset({operator.floordiv, operator.ifloordiv, operator.mod, operator.imod})
_POWERS = frozenset({operator.pow, operator.ipow})


def is_exact_on_symbols(function: Callable[..., Any], numbers: Sequence[Any]) -> bool:
    """Whether SymPy's result is Python's for all sizes, and Python never raises. `numbers` are ints or symbols."""
    if not all(type(number) in (int, torch.SymInt) for number in numbers):
        return False
    if function in _DIVISIONS:
        return len(numbers) == 2 and statically_known_true(numbers[1] > 0)
    if function in _POWERS:
        return len(numbers) == 2 and type(numbers[1]) is int and numbers[1] > 0
    return function in _EXACT


def operand_for_size(tx: Any, size: Any) -> Operand:
    """Of one of Dynamo's own symbolic variables."""
    if isinstance(size.sym_num, torch.SymBool):
        return fixed(size.evaluate_expr())
    node = size.sym_num.node
    operand: Operand = remembered(node.expr, partial(_read_from_inputs, tx, node))
    return operand


def _read_from_inputs(tx: Any, node: Any) -> Operand:
    symbols, sources = sorted(node.expr.free_symbols, key=str), tx.output.shape_env.var_to_sources
    if node.hint is None or not all(sources.get(symbol) for symbol in symbols):
        raise DepartureError("it computes with a size that depends on the data")
    if not symbols:
        return fixed(int(node.expr))
    given = tuple(Given(sources[symbol][0]) for symbol in symbols)
    if node.expr.is_Symbol:
        return Operand(given[0], int(node.hint))
    positions = {str(symbol): f"n{position}" for position, symbol in enumerate(symbols)}
    source = re.sub(r"\w+", lambda word: positions.get(word[0], word[0]), PythonPrinter().doprint(node.expr))
    return Operand(Applied(partial(_size_from, source), given), int(node.hint))


def _size_from(source: str, *lengths: int) -> Any:
    return function_of_lengths(source, len(lengths))(*lengths)

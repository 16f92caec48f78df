"""Arithmetic that has been written down, and the function that works it out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True, eq=False)
class Given:
    origin: Any  # Where each call finds it: one of Dynamo's sources, or a tensor of the graph.


@dataclass(frozen=True, eq=False)
class Applied:
    function: Callable[..., Any]
    operands: tuple["Term", ...]


Term = Fixed | Given | Applied
Calculation = Callable[..., Any]


def calculation_of(terms: Sequence[Term]) -> tuple[Calculation, list[Any]]:
    """A function that works them out in turn and returns the last, and the origins of its arguments."""
    ordered = _operands_first(terms)
    given = [term for term in ordered if isinstance(term, Given)]
    fixed = [term for term in ordered if isinstance(term, Fixed)]
    applied = [term for term in ordered if isinstance(term, Applied)]
    in_slots: list[Term] = [*given, *fixed, *applied]
    slots = {term: slot for slot, term in enumerate(in_slots)}
    constants = [term.value for term in fixed]
    steps = [(term.function, [slots[operand] for operand in term.operands]) for term in applied]
    return partial(_calculate, constants, steps, slots[terms[-1]]), [term.origin for term in given]


def _calculate(constants: list[Any], steps: list[tuple[Calculation, list[int]]], last: int, *arguments: Any) -> Any:
    values = [*arguments, *constants]
    value_at = values.__getitem__
    for function, operands in steps:
        values.append(function(*map(value_at, operands)))
    return values[last]


def _operands_first(terms: Sequence[Term]) -> list[Term]:
    """Without recursion, since a running sum is as deep as its loop is long."""
    ordered: dict[Term, None] = {}
    waiting = list(reversed(terms))
    while waiting:
        term = waiting[-1]
        operands = term.operands if isinstance(term, Applied) else ()
        if missing := [operand for operand in operands if operand not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def identity_of(value: Any) -> tuple[type, Any]:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN equal to itself."""
    if type(value) in (bool, int, str):
        return type(value), value
    return type(value), value.tobytes() if hasattr(value, "tobytes") else repr(value)

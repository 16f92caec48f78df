"""Sizes that are expressions in the lengths of a call, so that one program serves many shapes.

A `Size` is a polynomial. Its variables are lengths (`n0`, `n1`, ...) and whatever else Python's text can say about
them, such as `(n0 // 2)`. Code that handles programs computes with it as with an int. Whatever that code asks about
its value is answered for the current lengths, and noted as a condition that later lengths must meet too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch

Terms = tuple[tuple[tuple[str, ...], int], ...]  # Sorted: each product of variables, with its coefficient.


@lru_cache(maxsize=4096)
def function_of_lengths(source: str, count: int) -> Callable[..., Any]:
    """The source is made of Dynamo's expressions and our own, never of the user's text."""
    names = ", ".join(f"n{number}" for number in range(count))
    return eval(f"lambda {names}: {source}", {"math": math, "torch": torch})  # type: ignore[no-any-return]


class Lengths:
    """The values of Dynamo's symbols in the current call, and the conditions under which a program is right."""

    def __init__(self, values: tuple[int, ...], conditions: Iterable[str] = ()) -> None:
        self.values = values
        self.conditions = dict.fromkeys(conditions)
        self.worked_out: dict[tuple[str, str, str | int], Any] = {}  # Every layer of a model does the same few sums.
        self._test: Callable[..., bool] | None = None

    def admits(self, values: tuple[int, ...]) -> bool:
        if self._test is None:
            source = " and ".join(f"({condition})" for condition in self.conditions) or "True"
            self._test = function_of_lengths(source, len(values))
        return self._test(*values)

    def evaluate(self, source: str) -> Any:
        return function_of_lengths(source, len(self.values))(*self.values)

    def decide(self, claim: str) -> bool:
        holds = bool(self.evaluate(claim))
        if (condition := claim if holds else f"not {claim}") not in self.conditions:
            self.conditions[condition], self._test = None, None
        return holds

    def adopt(self, conditions: Sequence[str]) -> bool:
        """Adds them, unless the current lengths do not meet them."""
        if holds := Lengths(self.values, conditions).admits(self.values):
            self.conditions, self._test = self.conditions | dict.fromkeys(conditions), None
        return holds

    def variable(self, source: str) -> "Size":
        return Size((((source,), 1),), self)


def _remembered(operation: Callable[["Size", Any], Any]) -> Callable[["Size", Any], Any]:
    name = operation.__name__

    def look_up(size: "Size", other: Any) -> Any:
        kind = type(other)
        if kind is not int and kind is not Size:
            return operation(size, other)
        key, worked_out = (size.source, name, other if kind is int else other.source), size.lengths.worked_out
        if key not in worked_out:
            worked_out[key] = operation(size, other)
        return worked_out[key]

    return look_up


class Size:
    __slots__ = ("_hash", "lengths", "source", "terms")

    def __init__(self, terms: Terms, lengths: Lengths) -> None:
        self.terms, self.lengths, self._hash = terms, lengths, hash(terms)
        self.source = _source_of(terms)

    @property
    def value(self) -> int:
        """For now. Unlike `int()`, it sets no condition."""
        return int(self.lengths.evaluate(self.source))

    def _of(self, terms: Terms | int) -> Any:
        return Size(terms, self.lengths) if type(terms) is tuple else terms

    @_remembered
    def __add__(self, other: Any) -> Any:
        return self._of(_sum_of(self.terms, _terms_of(other)))

    @_remembered
    def __mul__(self, other: Any) -> Any:
        return self._of(_product_of(self.terms, _terms_of(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    @_remembered
    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    @_remembered
    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self._divided(self, other)

    @_remembered
    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return self._divided(other, self)

    def __floordiv__(self, other: Any) -> Any:
        return divmod(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return divmod(other, self)[0]

    def __mod__(self, other: Any) -> Any:
        return divmod(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return divmod(other, self)[1]

    def _divided(self, dividend: Any, divisor: Any) -> tuple[Any, Any]:
        if not divisor:
            raise ZeroDivisionError
        (variables, constant), *more = _terms_of(divisor)
        terms = [(Counter(product), factor) for product, factor in _terms_of(dividend) if factor]
        if not more and all(Counter(variables) <= product and factor % constant == 0 for product, factor in terms):
            parts = (((*(product - Counter(variables)).elements(),), factor // constant) for product, factor in terms)
            return self._of(_collected(parts)), 0
        quotient = self.lengths.variable(f"({dividend!r} // {divisor!r})")
        return quotient, dividend - quotient * divisor

    def _compared(self, relation: str, other: Any) -> bool:
        difference = self - other
        if type(difference) is int:  # It holds for any lengths.
            return bool(function_of_lengths(f"{difference} {relation} 0", 0)())
        return self.lengths.decide(f"{difference.source} {relation} 0")

    def __lt__(self, other: Any) -> bool:
        return self._compared("<", other)

    def __le__(self, other: Any) -> bool:
        return self._compared("<=", other)

    def __gt__(self, other: Any) -> bool:
        return self._compared(">", other)

    def __ge__(self, other: Any) -> bool:
        return self._compared(">=", other)

    def __eq__(self, other: object) -> bool:
        """Sizes that only happen to be equal count as different, which can cost a fusion but no result."""
        if type(other) is int and other in (0, 1):  # Kernels treat these apart.
            return self._compared("==", other)
        return type(other) is Size and self.terms == other.terms

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._compared("==", value := self.value)
        return value

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"({self.source})"


def _collected(terms: Iterable[tuple[tuple[str, ...], int]]) -> Terms | int:
    factors: Counter[tuple[str, ...]] = Counter()
    for product, factor in terms:
        factors[tuple(sorted(product))] += factor
    left = tuple(sorted(term for term in factors.items() if term[1]))
    return left if any(product for product, _ in left) else factors[()]


def _sum_of(first: Terms, second: Terms) -> Terms | int:
    return _collected((*first, *second))


def _product_of(first: Terms, second: Terms) -> Terms | int:
    return _collected((own + other, a * b) for own, a in first for other, b in second)


@lru_cache(maxsize=4096)
def _source_of(terms: Terms) -> str:
    return " + ".join("*".join([str(factor), *product]) for product, factor in terms)


def _terms_of(number: Any) -> Terms:
    if type(number) is Size:
        return number.terms
    if not isinstance(number, int):
        raise TypeError(f"A size cannot be combined with a {type(number).__name__}.")
    return (((), int(number)),)


def evaluator_of(sizes: Sequence[Size]) -> Callable[..., list[int]]:
    """It takes the lengths' values."""
    return function_of_lengths(f"[{', '.join(size.source for size in sizes)}]", len(sizes[0].lengths.values))


class SizeChange:
    """Copies tuples, named tuples, lists and dictionaries, at any depth, with each `Size` changed.

    A tuple that several items share is copied once, and stays shared.
    """

    def __init__(self, change: Callable[[Size], Any]) -> None:
        self._change = change
        self._sizes: dict[str, Any] = {}
        self._tuples: dict[int, tuple[Any, Any]] = {}  # The original is kept, so that its id is not used again.

    def __call__(self, item: Any) -> Any:
        kind = type(item)
        if kind is Size:
            if item.source not in self._sizes:
                self._sizes[item.source] = self._change(item)
            return self._sizes[item.source]
        if kind is dict:
            return {key: self(value) for key, value in item.items()}
        if not isinstance(item, tuple | list):
            return item
        if known := self._tuples.get(id(item)):
            return known[1]
        parts = [part if type(part) is int else self(part) for part in item]
        copy = kind(*parts) if hasattr(kind, "_fields") else kind(parts)
        if isinstance(item, tuple):
            self._tuples[id(item)] = item, copy
        return copy

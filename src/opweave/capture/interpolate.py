"""Derives the program for an unseen length from recordings of lengths on both sides of it.

Where every size in Dynamo's graph is a polynomial in the length, so is every size, stride, offset and integer
argument of its operators. The recordings must agree in all else, and each polynomial must have whole
coefficients and be confirmed by a recording more than it needs. Nothing is extrapolated, so no threshold at
which PyTorch picks other operators can lie between the recordings and the derived length.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import torch

from opweave.capture.program import Instruction, Program, Ref
from opweave.capture.recording import Capture

FEWEST_RECORDINGS = 4
_OPAQUE_SIZES = frozenset({"mkldnn_rnn_layer"})  # Its workspace is rounded up to pages.


class _MismatchError(Exception):
    pass


class _Varying:
    """A part of the program as a function of the length. Parts are shared, so the latest value is kept."""

    __slots__ = ("_compute", "_length", "_value")

    def __init__(self, compute: Callable[[int], Any]) -> None:
        self._compute, self._length, self._value = compute, -1, None

    def at(self, length: int) -> Any:
        if length != self._length:
            self._value, self._length = self._compute(length), length
        return self._value


def fit_captures(by_length: Mapping[int, Capture]) -> Callable[[int], Capture] | None:
    """None unless the captures are one program in different sizes."""
    lengths, captures = list(by_length), list(by_length.values())
    if len(lengths) < FEWEST_RECORDINGS or any(item.type in _OPAQUE_SIZES for item in captures[0].program.instructions):
        return None

    @cache
    def fit_plain(values: tuple[Any, ...]) -> Any:
        if type(values[0]) is int:
            return _polynomial(lengths, values)
        if len({ref.buffer for ref in values}) > 1:
            raise _MismatchError
        return fit_parts(values, lambda parts: Ref(*parts))

    def fit_parts(values: Sequence[Sequence[Any]], assemble: Callable[[list[Any]], Any]) -> Any:
        if len(set(map(len, values))) > 1:
            raise _MismatchError
        parts = [fit(column) for column in zip(*values, strict=True)]
        if not any(type(part) is _Varying for part in parts):
            return assemble(parts)
        return _Varying(
            lambda length: assemble([part.at(length) if type(part) is _Varying else part for part in parts])
        )

    def fit(values: tuple[Any, ...]) -> Any:
        first, kind = values[0], type(values[0])
        if any(type(value) is not kind for value in values):
            raise _MismatchError
        if kind in (list, tuple):
            return fit_parts(values, kind)
        if kind in (Capture, Program, Instruction):
            names = [field.name for field in fields(first)]
            return fit_parts([[getattr(value, name) for name in names] for value in values], lambda parts: kind(*parts))
        same = torch.equal if isinstance(first, torch.Tensor) else lambda a, b: a == b
        if all(same(first, value) for value in values[1:]):
            return first
        if kind in (int, Ref):
            return fit_plain(values)
        raise _MismatchError

    if len({_wiring(capture) for capture in captures}) > 1:
        return None
    try:
        fitted = fit(tuple(captures))
    except _MismatchError:
        return None
    return fitted.at if type(fitted) is _Varying else lambda _: fitted


def _wiring(capture: Capture) -> tuple[Any, ...]:
    """The integers that are names, not sizes."""
    writes = tuple(instruction.writes for instruction in capture.program.instructions)
    return capture.program.buffer_count, capture.seeded, tuple(position for position, _ in capture.gradients), writes


def _polynomial(lengths: Sequence[int], values: Sequence[int]) -> _Varying:
    """Newton's divided differences, which are whole numbers exactly if the coefficients are."""
    coefficients, row = [], list(values)
    for order in range(1, len(lengths)):
        coefficients.append(row[0])
        steps = [divmod(row[i + 1] - row[i], lengths[i + order] - lengths[i]) for i in range(len(row) - 1)]
        if any(remainder for _, remainder in steps):
            raise _MismatchError
        row = [quotient for quotient, _ in steps]
    if row[0]:
        raise _MismatchError

    def evaluate(length: int) -> int:
        value = 0
        for known, coefficient in zip(reversed(lengths[:-1]), reversed(coefficients), strict=True):
            value = value * (length - known) + coefficient
        return value

    return _Varying(evaluate)

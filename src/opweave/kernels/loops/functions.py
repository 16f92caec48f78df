"""exp, tanh and their kin, over the whole range of float32 and float64.

Those that activations use are written out, so that the loop keeps its registers. The others are calls of SLEEF, which
PyTorch's own kernels use.
"""

import ctypes
import math
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from opweave.kernels.loops.writer import Value

OWN_FUNCTIONS = ("exp", "tanh", "bell", "normal_cdf")
LIBRARY_FUNCTIONS = ("log", "log1p", "expm1", "sin", "cos", "erf", "pow")
_SLEEF_VECTORS = ("f4", "f8", "f16", "d2", "d4", "d8")


class _Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    terms: int  # Of Taylor's series for e^x: enough within half of ln 2.
    vanishing: float  # Below it e^x is 0; above the next it is infinite; above the last tanh is 1.
    overflowing: float
    saturating: float


_FORMATS = {"float": _Format("i32", 23, 127, 7, -104, 89, 10), "double": _Format("i64", 52, 1023, 13, -746, 710, 20)}
# Abramowitz and Stegun's formula 7.1.26 for erf, highest power first. Its error of 1e-7 is absolute, which suits GELU.
_ERF_SCALE, _ERF_SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

_BELL_TERMS, _LEAST_BELL_POWER = 6, -100  # Of two. Products with smaller numbers could underflow, which is slow.


def _polynomial(x: Value, coefficients: list[float] | tuple[float, ...]) -> Value:
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.times_plus(x, coefficient)
    return result


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """`power` and `rest`, where e^x = 2^power * (1 + rest)."""
    own = _FORMATS[x.element]
    rounder = x.like(3 << own.fraction_bits - 1)  # Adding it leaves a whole number in the lowest bits.
    shifted = x.times_plus(1 / math.log(2), rounder)
    whole = shifted - rounder
    grid = 2 ** (own.fraction_bits - 14)  # The product of `whole` and `high` is exact.
    high = round(math.log(2) * grid) / grid
    small = whole.times_plus(
        float(Decimal(high) - Decimal("0.69314718055994530941723212145818")), whole.times_plus(-high, x)
    )
    series = _polynomial(small, [1 / math.factorial(power) for power in range(own.terms, 1, -1)])
    power = shifted.cast("bitcast", own.integer) - rounder.cast("bitcast", own.integer)
    return power, series.times_plus(small * small, small)


def _two_to_the(power: Value, element: str) -> Value:
    own = _FORMATS[element]
    return ((power + own.bias) << own.fraction_bits).cast("bitcast", element)


def exp(x: Value) -> Value:
    own, zero = _FORMATS[x.element], x.like(0)
    vanishes = x < own.vanishing  # Left out, because underflow is slow and masked scores are common.
    power, rest = _reduced_exp(vanishes.choose(zero, (x > own.overflowing).choose(x.like(own.overflowing), x)))
    half = power >> 1
    scale = _two_to_the(half, x.element)
    return vanishes.choose(zero, rest.times_plus(scale, scale) * _two_to_the(power - half, x.element))


def tanh(x: Value) -> Value:
    size, saturating = x.intrinsic("fabs"), _FORMATS[x.element].saturating
    power, rest = _reduced_exp((size > saturating).choose(x.like(saturating), size) * 2)
    scale = _two_to_the(power, x.element)
    less_one = scale.times_plus(rest, scale - 1)
    return (size > saturating).choose(x.like(1), less_one / (less_one + 2)).intrinsic("copysign", x)


def bell(x: Value) -> Value:
    """e^(-x^2 / 2). In float32 its error is small against 1, not against itself, which suits GELU and is cheaper."""
    if x.element == "double":
        return exp(x * x * -0.5)
    own = _FORMATS[x.element]
    rounder, power = x.like(3 << own.fraction_bits - 1), x * x * (-0.5 / math.log(2))
    shifted = power + rounder
    coefficients = [math.log(2) ** term / math.factorial(term) for term in range(_BELL_TERMS, -1, -1)]
    fraction = _polynomial(power - (shifted - rounder), coefficients)
    bits = fraction.cast("bitcast", own.integer) + (shifted.cast("bitcast", own.integer) << own.fraction_bits)
    return (power < _LEAST_BELL_POWER).choose(x.like(0), bits.cast("bitcast", x.element))


def normal_cdf(x: Value) -> Value:
    if x.element == "double":
        return (from_library("erf", x * math.sqrt(0.5)) + 1) * 0.5
    t = x.like(1) / x.intrinsic("fabs").times_plus(_ERF_SCALE * math.sqrt(0.5), 1)
    tail = _polynomial(t, [coefficient / 2 for coefficient in _ERF_SERIES]) * t * bell(x)
    return (x < 0).choose(tail, x.like(1) - tail)


def from_library(name: str, x: Value, *others: Value) -> Value:
    writer, letter = x.writer, x.element[0]
    if x.lanes == 1:
        return writer.call(f"{name}f" if x.element == "float" else name, x, x, *others)
    if (vectorised := f"Sleef_{name}{letter}{x.lanes}_u10") in sleef_addresses():
        return writer.call(vectorised, x, x, *others)
    result = x
    for lane in range(x.lanes):
        own = [writer.value(x.element, 1, f"extractelement {each}, i32 {lane}") for each in (x, *others)]
        result = writer.value(x.element, x.lanes, f"insertelement {result}, {from_library(name, *own)}, i32 {lane}")
    return result


@cache
def sleef_addresses() -> dict[str, int]:
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    names = [f"Sleef_{name}{width}_u10" for name in LIBRARY_FUNCTIONS for width in _SLEEF_VECTORS]
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names if hasattr(library, name)}

"""The element-wise steps of a loop, and the conversions between its types."""

import operator
from collections.abc import Callable
from functools import partial

from opweave.kernels.loops import functions
from opweave.kernels.loops.writer import Value

IN_REGISTERS = {"f32": "float", "f64": "double", "bf16": "float", "bool": "i1", "i64": "i64"}
IN_MEMORY = IN_REGISTERS | {"bf16": "i16", "bool": "i8"}
_UPPER_HALF, _QUIET_NAN = -0x10000, 0x7FC00000

OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: x ^ 1,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": Value.equals,
    "where": Value.choose,
    "abs": lambda x: x.intrinsic("fabs"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "exp": functions.exp,
    "tanh": functions.tanh,
    "bell": functions.bell,
    "normal_cdf": functions.normal_cdf,
    **{name: partial(functions.from_library, name) for name in functions.LIBRARY_FUNCTIONS},
}


def converted(x: Value, kind: str) -> Value:
    """Never from a float to an integer."""
    element = IN_REGISTERS[kind]
    if kind == "bf16":
        return _rounded_to_bf16(converted(x, "f32"))
    if x.element == element:
        return x
    if kind == "bool":
        return x.differs(0)
    if x.element == "i1":
        return x.cast("zext" if kind == "i64" else "uitofp", element)
    if x.element == "i64":
        return x.cast("sitofp", element)
    return x.cast("fpext" if kind == "f64" else "fptrunc", element)


def _rounded_to_bf16(x: Value) -> Value:
    """To the nearest, with ties to even."""
    bits = x.cast("bitcast", "i32")
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) & _UPPER_HALF
    return x.equals(x).choose(rounded, _QUIET_NAN).cast("bitcast", "float")


def from_memory(x: Value, kind: str) -> Value:
    if kind == "bf16":
        return (x.cast("zext", "i32") << 16).cast("bitcast", "float")
    return x.differs(0) if kind == "bool" else x


def for_memory(x: Value, kind: str) -> Value:
    if kind == "bf16":
        return (x.cast("bitcast", "i32") >> 16).cast("trunc", "i16")
    return x.cast("zext", "i8") if kind == "bool" else x

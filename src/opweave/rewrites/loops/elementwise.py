"""PyTorch's element-wise operators as formulas. As in eager, each converts its operands and rounds its result."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from opweave.ir.loops import TYPES
from opweave.ir.program import Instruction, Ref
from opweave.ir.sizes import Size
from opweave.rewrites.loops.accesses import Domain
from opweave.rewrites.loops.stage import Stage, Store
from opweave.rewrites.loops.terms import FLOATS, Term, arithmetic_type, loaded, term_of, where

Formulas = dict[str, Callable[..., Term | None]]
_CUBIC, _ROOT_TWO_OVER_PI = 0.044715, math.sqrt(2 / math.pi)  # Of GELU's approximation by tanh.
_OVERLOADS = frozenset({"", "Tensor", "Scalar", "Tensor_Scalar", "self"})
_VECTOR_PAIR = 32


def sigmoid(x: Term) -> Term:
    return 1 / ((-x).apply("exp") + 1)


def _tanh_gate(x: Term) -> Term:
    return ((x + x * x * x * _CUBIC) * _ROOT_TWO_OVER_PI).apply("tanh")


def _gelu(x: Term, approximate: str) -> Term:
    return x * 0.5 * (_tanh_gate(x) + 1) if approximate == "tanh" else x * x.apply("normal_cdf")


def _gelu_backward(gradient: Term, x: Term, approximate: str) -> Term:
    if approximate != "tanh":
        density = x.apply("bell") * (_ROOT_TWO_OVER_PI / 2)
        return gradient * (x.apply("normal_cdf") + x * density)
    gate = _tanh_gate(x)
    slope = (1 - gate * gate) * (x * x * (1.5 * _CUBIC * _ROOT_TWO_OVER_PI) + _ROOT_TWO_OVER_PI / 2)
    return gradient * ((gate + 1) * 0.5 + x * slope)


def _silu_backward(gradient: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _softplus(x: Term, beta: float, threshold: float) -> Term:
    return where(x * beta > threshold, x, (x * beta).apply("exp").apply("log1p") / beta)


def _softplus_backward(gradient: Term, x: Term, beta: float, threshold: float) -> Term:
    power = (x * beta).apply("exp")
    return where(x * beta > threshold, gradient, gradient * power / (power + 1))


def _power(x: Term, exponent: Any) -> Term | None:
    """With the exponents that PyTorch's kernel treats apart."""
    if not isinstance(exponent, int | float):
        return None
    root = x.apply("sqrt")
    special = {0: x.like(1), 1: x, 2: x * x, 3: x * x * x, 0.5: root, -0.5: 1 / root, -1: 1 / x, -2: 1 / (x * x)}
    return special[exponent] if exponent in special else x.apply("pow", exponent)


def _larger(a: Term, b: Any) -> Term:
    return a if b is None else where((a < b) | a.like(b).is_nan, b, a)


def _smaller(a: Term, b: Any) -> Term:
    return a if b is None else where((a > b) | a.like(b).is_nan, b, a)


def _scaled(x: Term, other: Term | float, alpha: float) -> Term:
    return x.like(other) * alpha


# By name, in place or not. Each takes the operator's own arguments, with terms for tensors.
OF_NUMBERS: Formulas = {
    "add": lambda a, b, alpha: a + _scaled(a, b, alpha),
    "sub": lambda a, b, alpha: a - _scaled(a, b, alpha),
    "rsub": lambda a, b, alpha: a.like(b) - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "maximum": _larger,
    "minimum": _smaller,
    "clamp": lambda x, low, high: _smaller(_larger(x, low), high),
    "clamp_min": _larger,
    "clamp_max": _smaller,
}
OF_FLOATS: Formulas = OF_NUMBERS | {
    "div": lambda a, b: a / b,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "pow": _power,
    "abs": abs,
    "sgn": lambda x: (x > 0).to(x.type) - (x < 0).to(x.type),
    "addcmul": lambda x, a, b, value: x + a * value * b,
    "addcdiv": lambda x, a, b, value: x + a * value / b,
    **{
        name: lambda x, name=name: x.apply(name)
        for name in ("exp", "tanh", "sqrt", "floor", "log", "log1p", "expm1", "sin", "cos", "erf")
    },
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "silu": lambda x: x / ((-x).apply("exp") + 1),
    "silu_backward": _silu_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda gradient, x, limit: where(x <= limit, 0, gradient),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope),
    "hardtanh": lambda x, low, high: _smaller(_larger(x, low), high),
    "hardtanh_backward": lambda gradient, x, low, high: where((x > low) & (x < high), gradient, 0),
}
COMPARISONS: Formulas = {
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a.equals(b),
    "ne": lambda a, b: ~a.equals(b),
}
OF_BOOLS: Formulas = {
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: a & b),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: a | b),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: ~x),
}
# These compute nothing. Each takes a function that gives a term of a type, the result's type, and the arguments.
MOVES: Formulas = {
    "where": lambda term, kind, condition, a, b: where(term(condition, "bool"), term(a, kind), term(b, kind)),
    "masked_fill": lambda term, kind, x, mask, value: where(term(mask, "bool"), term(value, kind), term(x, kind)),
    **dict.fromkeys(("clone", "_to_copy"), lambda term, kind, x, *_: term(x, kind)),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), lambda term, kind, _, value, *__: term(value, kind)),
    "scalar_tensor": lambda term, kind, value, *_: term(value, kind),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda term, kind, *_: term(0, kind)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda term, kind, *_: term(1, kind)),
}
NAMES = frozenset({*OF_FLOATS, *COMPARISONS, *OF_BOOLS, *MOVES})


def elementwise_stage(instruction: Instruction) -> Stage | None:
    name, args = instruction.type.removesuffix("_"), instruction.args
    if name not in NAMES or instruction.op._schema.overload_name not in _OVERLOADS:
        return None
    target = instruction.target
    domain, kind = Domain.of(target), TYPES[target.dtype]

    def term(arg: Any, own_kind: str) -> Term:
        return term_of(loaded(domain.access(arg)) if type(arg) is Ref else _number(arg), own_kind)

    if name in MOVES:
        truncates = kind == "i64" and any(_dtype_of(arg).is_floating_point for arg in args if _is_operand(arg))
        result = None if truncates else MOVES[name](term, kind, *args)
    elif type(args[0]) is not Ref or _is_irregular(instruction):
        return None
    else:
        common = _common_type(name, args, target.dtype)
        formula = _formulas_for(name, common).get(name)

        def operand(arg: Any) -> Any:
            is_rounded = name in COMPARISONS or isinstance(arg, Ref | torch.Tensor)
            return term(arg, common).to(arithmetic_type(common)) if is_rounded else arg

        result = formula(*map(operand, args)) if formula else None
    return None if result is None else Stage(domain.count, [Store(domain.access(target), result)])


def _formulas_for(name: str, common: str) -> Formulas:
    if common == "bool":
        return OF_BOOLS
    return COMPARISONS if name in COMPARISONS else OF_FLOATS if common in FLOATS else OF_NUMBERS


def _is_irregular(instruction: Instruction) -> bool:
    """PyTorch's kernel stops a NaN's gradient in whole vectors, but passes it in what is left over."""
    return instruction.type == "hardtanh_backward" and bool(instruction.args[0].numel % _VECTOR_PAIR)


def _number(constant: Any) -> Any:
    return constant.tolist() if isinstance(constant, torch.Tensor) else constant


def _is_operand(arg: Any) -> bool:
    return isinstance(arg, Ref | torch.Tensor | int | float | Size)


def _dtype_of(arg: Any) -> torch.dtype:
    if isinstance(arg, Ref | torch.Tensor):
        return arg.dtype
    return torch.float32 if isinstance(arg, float) else torch.bool if isinstance(arg, bool) else torch.int64


def _common_type(name: str, args: Sequence[Any], result: torch.dtype) -> str:
    """By PyTorch's rule of promotion: among floats, tensors with dimensions outrank those without, and then numbers."""
    if name.startswith("logical"):
        return "bool"
    tensors = [arg for arg in args if isinstance(arg, Ref | torch.Tensor)]
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
    if floats:
        leading = [tensor for tensor in floats if type(tensor) is Ref and tensor.sizes] or floats
        return TYPES[reduce(torch.promote_types, [tensor.dtype for tensor in leading])]
    if result.is_floating_point:
        return TYPES[result]
    if any(isinstance(arg, float) for arg in args):  # They are compared in the default type, which may change.
        return "bool"
    return TYPES[reduce(torch.promote_types, [result, *map(_dtype_of, filter(_is_operand, args))])]

"""PyTorch's element-wise operators as steps of the executor's interpreter, which math/pointwise.h describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opweave.ir.program import Instruction, Ref
from opweave.ir.sizes import Size

_COPY, _ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _IF_AT_MOST, _IF_BELOW = range(7)
_EXP, _TANH, _SIGMOID, _GELU, _GELU_SLOPE = range(7, 12)
_OPERANDS = 4
_CUBIC, _ROOT_TWO_OVER_PI = 0.044715, math.sqrt(2 / math.pi)  # Of GELU's approximation by tanh.


@dataclass(frozen=True, eq=False)
class Term:
    """A value at each element: a step, or else the tensor `source`."""

    operation: int = -1
    operands: tuple["Term | float", ...] = ()
    source: Ref | None = None

    def __add__(self, other: "Term | float") -> "Term":
        return Term(_ADD, (self, other))

    def __sub__(self, other: "Term | float") -> "Term":
        return Term(_SUBTRACT, (self, other))

    def __rsub__(self, other: float) -> "Term":
        return Term(_SUBTRACT, (other, self))

    def __mul__(self, other: "Term | float") -> "Term":
        return self if other == 1 else Term(_MULTIPLY, (self, other))

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term(_DIVIDE, (self, other))

    def __rtruediv__(self, other: float) -> "Term":
        return Term(_DIVIDE, (other, self))

    __radd__, __rmul__ = __add__, __mul__


def _if_at_most(*operands: Term | float) -> Term:
    """(value, limit, then, otherwise). A NaN is not at most anything."""
    return Term(_IF_AT_MOST, operands)


def _if_below(*operands: Term | float) -> Term:
    """(value, limit, then, otherwise). A NaN is not below anything, nor is anything below it."""
    return Term(_IF_BELOW, operands)


def _sigmoid(x: Term) -> Term:
    return Term(_SIGMOID, (x,))


def _tanh_gate(x: Term) -> Term:
    return Term(_TANH, ((x + x * x * x * _CUBIC) * _ROOT_TWO_OVER_PI,))


def _gelu(x: Term, approximate: str) -> Term:
    return x * 0.5 * (_tanh_gate(x) + 1) if approximate == "tanh" else Term(_GELU, (x,))


def _gelu_backward(gradient: Term, x: Term, approximate: str) -> Term:
    if approximate != "tanh":
        return gradient * Term(_GELU_SLOPE, (x,))
    gate = _tanh_gate(x)
    slope = (1 - gate * gate) * (x * x * (1.5 * _CUBIC * _ROOT_TWO_OVER_PI) + _ROOT_TWO_OVER_PI / 2)
    return gradient * ((gate + 1) * 0.5 + x * slope)


def _silu_backward(gradient: Term, x: Term) -> Term:
    gate = _sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


def _power(x: Term, exponent: Any) -> Term | None:
    return {1: Term(_COPY, (x,)), 2: x * x, 3: x * x * x}.get(exponent)


# By name, in place or not. Each takes the operator's own arguments, with terms for tensors.
_FORMULAS: dict[str, Callable[..., Term | None]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: Term(_MULTIPLY, (a, b)),
    "div": lambda a, b, rounding=None: None if rounding else a / b,
    "neg": lambda x: x * -1,
    "clone": lambda x, _: Term(_COPY, (x,)),
    "pow": _power,
    "exp": lambda x: Term(_EXP, (x,)),
    "tanh": lambda x: Term(_TANH, (x,)),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "silu": lambda x: x * _sigmoid(x),
    "silu_backward": _silu_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "relu": lambda x: _if_below(x, 0, 0, x),
    "threshold_backward": lambda gradient, x, limit: _if_at_most(x, limit, 0, gradient),
    "leaky_relu": lambda x, slope: _if_at_most(x, 0, x * slope, x),
    "leaky_relu_backward": lambda gradient, x, slope, _: _if_below(0, x, gradient, gradient * slope),
    "hardtanh": lambda x, low, high: _if_below(x, low, low, _if_below(high, x, high, x)) if low < high else None,
    "hardtanh_backward": lambda gradient, x, low, high: _if_below(low, x, _if_below(x, high, gradient, 0), 0),
}
_OVERLOADS = frozenset({"", "Tensor", "Scalar", "Tensor_Scalar"})
_VECTOR_PAIR = 32
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def has_formula(instruction: Instruction) -> bool:
    op, args = instruction.op, instruction.args
    if op.namespace != "aten" or instruction.type.rstrip("_") not in _FORMULAS:
        return False
    if op._schema.overload_name not in _OVERLOADS or type(args[0]) is not Ref:
        return False
    if any(type(arg) is Size for arg in args):  # The interpreter's constants are fixed.
        return False
    if instruction.type.rstrip("_") == "pow" and type(args[1]) is Ref:
        return False
    if instruction.type == "hardtanh_backward" and args[0].numel % _VECTOR_PAIR:
        return False  # PyTorch's kernel stops a NaN's gradient in whole vectors, but passes it in what is left over.
    numbers = [_number(arg) for arg in args if isinstance(arg, int | float | torch.Tensor)]
    ordinary = all(abs(number) <= _LARGEST_FLOAT32 for number in numbers)
    return ordinary and formula(instruction, lambda ref: Term(source=ref)) is not None


def formula(instruction: Instruction, term_for: Callable[[Ref], Term]) -> Term | None:
    def converted(arg: Any) -> Any:
        return term_for(arg) if type(arg) is Ref else _number(arg) if isinstance(arg, torch.Tensor) else arg

    return _FORMULAS[instruction.type.rstrip("_")](*map(converted, instruction.args))


def _number(constant: float | torch.Tensor) -> float:
    """A tensor that stands for a number has no dimensions. Any other is no ordinary number."""
    if isinstance(constant, torch.Tensor):
        return math.nan if constant.dim() or constant.is_complex() else float(constant.tolist())  # type: ignore[arg-type]
    return float(constant)


def assemble(targets: Sequence[Term]) -> tuple[list[Ref], list[int], list[float]]:
    """The sources, the code and the constants. A register is used again once its value has had its last reader."""
    ordered: dict[Term, None] = {}
    constants: dict[str, float] = {}  # By text, since 0.0 equals -0.0.

    def visit(term: Term | float) -> None:
        if not isinstance(term, Term):
            constants[repr(float(term))] = float(term)
        elif term not in ordered:
            for operand in term.operands:
                visit(operand)
            ordered[term] = None

    for target in targets:
        visit(target)
    sources, steps = [term for term in ordered if term.source], [term for term in ordered if not term.source]
    slots: dict[object, int] = {key: slot for slot, key in enumerate([*sources, *constants])}
    last_reader = {operand: step for step in steps for operand in step.operands if isinstance(operand, Term)}
    first_register, registers = len(slots), 0
    code: list[int] = []
    free: list[int] = []
    for step in steps:
        operands = [slots[item if isinstance(item, Term) else repr(float(item))] for item in step.operands]
        done = [item for item in dict.fromkeys(step.operands) if isinstance(item, Term) and last_reader[item] is step]
        free += [slots[item] for item in done if not item.source and item not in targets]
        if not free:
            free.append(first_register + registers)
            registers += 1
        slots[step] = free.pop()
        code += (step.operation, slots[step], *operands, *operands[:1] * (_OPERANDS - len(operands)))
    refs = [term.source for term in sources if term.source]
    return refs, [registers, *(slots[target] for target in targets), *code], list(constants.values())

"""The values that formulas compute with. Each becomes a step of a loop, as `ir/loops.py` describes them."""

from dataclasses import dataclass
from typing import Any

from opweave.ir.loops import TYPES
from opweave.ir.program import Ref
from opweave.ir.sizes import Size

FLOATS = ("f32", "f64", "bf16")


@dataclass(frozen=True, eq=False)
class Term:
    operation: str
    type: str
    operands: tuple["Term", ...] = ()
    detail: Any = None  # A load's access, or a number.

    def to(self, kind: str) -> "Term":
        return self if kind == self.type else Term("convert", kind, (self,))

    def like(self, other: "Term | float") -> "Term":
        return term_of(other, self.type)

    def apply(self, operation: str, *others: "Term | float") -> "Term":
        return Term(operation, self.type, (self, *map(self.like, others)))

    def _compared(self, operation: str, other: "Term | float") -> "Term":
        return Term(operation, "bool", (self, self.like(other)))

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: "Term | float") -> "Term":
        return self if is_one(other) else self.apply("multiply", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Term":
        return self.apply("negate")

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def __and__(self, other: "Term") -> "Term":
        return self.apply("and", other)

    def __or__(self, other: "Term") -> "Term":
        return self.apply("or", other)

    def __invert__(self) -> "Term":
        return self.apply("not")

    # Every comparison with a NaN is false.
    def __lt__(self, other: "Term | float") -> "Term":
        return self._compared("less", other)

    def __le__(self, other: "Term | float") -> "Term":
        return self._compared("at_most", other)

    def __gt__(self, other: "Term | float") -> "Term":
        return self.like(other) < self

    def __ge__(self, other: "Term | float") -> "Term":
        return self.like(other) <= self

    def equals(self, other: "Term | float") -> "Term":
        return self._compared("equal", other)

    @property
    def is_nan(self) -> "Term":
        return ~self.equals(self)

    def __bool__(self) -> bool:
        raise TypeError("A term's value is not known yet.")


def is_one(number: object) -> bool:
    return isinstance(number, int | float) and number == 1


def term_of(value: Term | Size | float, kind: str) -> Term:
    if isinstance(value, Term):
        return value.to(kind)
    if isinstance(value, Size) or (kind == "i64" and not isinstance(value, float)):
        return Term("number", "i64", detail=value if isinstance(value, Size) else int(value)).to(kind)
    return Term("number", "f64", detail=float(value)).to(kind)


def loaded(access: Ref, offset: Term | None = None) -> Term:
    """`offset` counts elements, and must be the same along a row."""
    return Term("load", TYPES[access.dtype], () if offset is None else (offset,), access)


def where(condition: Term, then: Term | float, otherwise: Term | float) -> Term:
    """One of the two is a term."""
    model = then if isinstance(then, Term) else otherwise
    assert isinstance(model, Term)
    return Term("where", model.type, (condition, model.like(then), model.like(otherwise)))


def row_sum(x: Term) -> Term:
    return Term("row_sum", "f64", (x,))


def row_max(x: Term) -> Term:
    """It ignores NaN."""
    return x.apply("row_max")


def checked(is_valid: Term, index: Term) -> Term:
    return Term("check", "i64", (is_valid, index))


def arithmetic_type(kind: str) -> str:
    return "f32" if kind == "bf16" else kind

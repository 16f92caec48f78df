"""What Dynamo sees in the place of a changing number, a NumPy scalar, or a text that is made of such numbers."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import NoneType
from typing import Any, NoReturn

import numpy as np
import torch
from torch._dynamo.exc import raise_observed_exception
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.misc import GetAttrVariable

from opweave.capture.dynamo.faithful.departure import CONTAINER_METHODS, Args, DepartureError, Kwargs
from opweave.capture.dynamo.faithful.numbers.expectations import expect
from opweave.capture.dynamo.faithful.numbers.sources import graph_input, source_of
from opweave.capture.dynamo.faithful.numbers.terms import Applied, Fixed, Term, identity_of
from opweave.capture.dynamo.faithful.restarts import trace_again_with_breaks_at
from opweave.capture.errors import COMPUTES_WITH_AN_ITEM

NUMPY_SCALARS = (np.bool_, np.integer, np.float16, np.float32, np.float64)
_PYTHON_SCALARS = (bool, int, float, str)
_PURE_METHODS = frozenset({"item", "is_integer", "bit_length", "bit_count", "conjugate", "round", "clip"})
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


@dataclass(frozen=True, eq=False)
class Operand:
    term: Term
    value: Any  # In this trace. If it comes from `.item()`, any value of its type.
    item_calls: frozenset[Hashable] = frozenset()  # The places of those that it depends on.
    has_known_type: bool = True  # As `max(0, loss.item())` has not.
    largest: float = math.inf  # If it comes from `.item()`: a bound on its size, unless it is infinite or NaN.
    may_be_negative: bool = True

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.term, Fixed)

    @cached_property
    def source(self) -> Any:
        return source_of(_tracing(), self.term)

    @cached_property
    def in_graph(self) -> Any:
        """The proxy of an input, or else a Python constant, which is then guarded."""
        if self.item_calls:
            self.wait(COMPUTES_WITH_AN_ITEM)
        plain = operand_of(computed(np.generic.item, [self])) if isinstance(self.value, np.generic) else self
        if plain.is_fixed or not _fits_any_operator(plain.value):
            return plain.fix()
        expect(_tracing(), _fits_any_operator, (plain.term,), True)
        return graph_input(_tracing(), plain.source, plain.value)

    def fix(self) -> Any:
        """Its value. Another one will need another trace."""
        if self.item_calls:
            self.wait(COMPUTES_WITH_AN_ITEM)
        if not self.is_fixed:
            expect(_tracing(), identity_of, (self.term,), identity_of(self.value))
        return self.value

    def wait(self, reason: str) -> NoReturn:
        """Makes a graph break of each `.item()` that it depends on."""
        if _tracing().output.root_tx.one_graph:
            DepartureError(reason).break_graph()
        trace_again_with_breaks_at(self.item_calls, reason)


class NumberVariable(SymNodeVariable):
    """Where Dynamo takes it for a symbol, it becomes an input of the graph; where for a constant, it is guarded."""

    _nonvar_fields = {"operand", *SymNodeVariable._nonvar_fields}  # noqa: RUF012

    def __init__(self, operand: Operand, **kwargs: Any) -> None:
        VariableTracker.__init__(self, **kwargs)
        self.operand = operand

    def debug_repr(self) -> str:
        return f"<{type(self.operand.value).__name__}>"

    def python_type(self) -> type:
        if not self.operand.has_known_type:
            self.operand.wait(COMPUTES_WITH_AN_ITEM)
        return type(self.operand.value)

    @property
    def proxy(self) -> Any:
        if isinstance(self.operand.value, np.bool_):
            DepartureError("it gives an operator one of NumPy's booleans").break_graph()  # Each reads it differently.
        return self.operand.in_graph

    @property
    def sym_num(self) -> Any:
        """A branch asks for this too."""
        if isinstance(self.operand.value, str):
            return bool(self.operand.fix())
        proxy = self.operand.in_graph
        return proxy.node.meta["example_value"] if isinstance(proxy, torch.fx.Proxy) else proxy

    def evaluate_expr(self, output_graph: Any = None) -> Any:
        value = self.operand.fix()
        return value.item() if isinstance(value, np.generic) else value

    def guard_as_python_constant(self) -> Any:
        return self.evaluate_expr()

    def nb_index_impl(self, tx: Any) -> Any:
        return ConstantVariable.create(operand_of(computed(operator.index, [self.operand])).fix())

    def bool_impl(self, tx: Any) -> Any:
        return ConstantVariable.create(operand_of(computed(bool, [self.operand])).fix())

    def richcompare_impl(self, tx: Any, other: Any, op: str) -> Any:
        """Containers compare their items so."""
        if other.is_tensor():
            return ConstantVariable.create(NotImplemented)
        if not is_scalar(other):
            return super().richcompare_impl(tx, other, op)
        outcome = computed(getattr(operator, op), [self.operand, operand_of(other)])
        return ConstantVariable.create(bool(operand_of(outcome).fix()))

    def call_obj_hasattr(self, tx: Any, name: str) -> Any:
        return ConstantVariable.create(hasattr(self.python_type(), name))

    def var_getattr(self, tx: Any, name: str) -> Any:
        if not callable(getattr(self.python_type(), name, None)):
            DepartureError(f"it reads .{name} of a number").break_graph()
        return GetAttrVariable(self, name)

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        is_pure = name in _PURE_METHODS or self.python_type() is str
        if not is_pure or kwargs or not all(map(is_scalar, args)):
            DepartureError(f"it calls .{name}() of a number").break_graph()
        return computed(getattr(self.python_type(), name), [self.operand, *map(operand_of, args)])


def _as_a_constant_would(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(ConstantVariable.create(self.evaluate_expr()), name)(*args, **kwargs)


for _method in CONTAINER_METHODS:  # For texts.
    setattr(NumberVariable, _method, _as_a_constant_would(_method))


def is_scalar(variable: Any) -> bool:
    variable = variable.realize()
    if type(variable) is NumberVariable:
        return True
    return type(variable) is ConstantVariable and type(variable.value) in (*_PYTHON_SCALARS, complex, NoneType)


def operand_of(variable: Any) -> Operand:
    """Of a variable that `is_scalar`."""
    variable = variable.realize()
    return variable.operand if type(variable) is NumberVariable else fixed(variable.value)


def fixed(value: Any) -> Operand:
    return Operand(Fixed(value), value)


def variable_of(operand: Operand) -> Any:
    if operand.is_fixed and not isinstance(operand.value, np.generic):
        return ConstantVariable.create(operand.value)
    return NumberVariable(operand)


def remembered(key: Hashable, make: Callable[[], Any]) -> Any:
    """Equal arithmetic gives the same variable, so that every layer that repeats it shares one input."""
    known = vars(_tracing().output).setdefault("_opweave_numbers", {})
    if key not in known:
        known[key] = make()
    return known[key]


def computed(function: Callable[..., Any], operands: Sequence[Operand]) -> Any:
    """The variable for `function(*operands)`, all of which must be known before the call."""
    for operand in operands:
        if operand.item_calls:
            operand.wait(COMPUTES_WITH_AN_ITEM)
    keys = [identity_of(operand.value) if operand.is_fixed else operand.term for operand in operands]
    return remembered((function, *keys), partial(_compute, function, operands))


def _compute(function: Callable[..., Any], operands: Sequence[Operand]) -> Any:
    tx, terms = _tracing(), tuple(operand.term for operand in operands)
    values, changes = [operand.value for operand in operands], not all(operand.is_fixed for operand in operands)
    if error := _error_of(function, *values):
        kind, arguments = error
        if kind.__module__ != "builtins":
            DepartureError(f"it raises an exception, {kind.__name__}").break_graph()
        if changes:
            expect(tx, partial(_error_of, function), terms, error)
        raise_observed_exception(kind, tx, args=[VariableTracker.build(tx, item) for item in arguments])
    result = function(*values)
    term = Applied(function, terms) if changes else Fixed(result)
    if function is divmod:
        return TupleVariable([computed(operator.getitem, [Operand(term, result), fixed(part)]) for part in (0, 1)])
    if type(result) not in _PYTHON_SCALARS and not isinstance(result, NUMPY_SCALARS):
        DepartureError(f"its arithmetic gives a {type(result).__name__}").break_graph()
    if changes:
        expect(tx, type, (term,), type(result))
    return variable_of(Operand(term, result))


def _error_of(function: Callable[..., Any], *operands: Any) -> tuple[type[Exception], tuple[Any, ...]] | None:
    try:
        function(*operands)
    except Exception as error:
        return type(error), error.args
    return None


def _fits_any_operator(number: Any) -> bool:
    """Operators refuse larger numbers, each in its own way, and Dynamo's symbols cannot be NaN."""
    if type(number) is int:
        return abs(number) < 2**63
    return type(number) is float and abs(number) <= _LARGEST_FLOAT32


def _tracing() -> Any:
    return InstructionTranslator.current_tx().output.current_tx

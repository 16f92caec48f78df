"""A block's arguments and results, as Dynamo's variables: what must be alike in two calls, and their graph nodes."""

from collections.abc import Callable, Hashable
from typing import Any

from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from opweave.capture.dynamo.faithful.numbers.terms import identity_of
from opweave.capture.fake_results import expression_of, layout_of


class UnrepeatableError(Exception):
    """Nothing could show that another call does the same."""


def kind_of_tensor(example: Any) -> Hashable:
    if type(example) is not FakeTensor or (layout := layout_of(example)) is None:
        raise UnrepeatableError
    return layout, example.requires_grad, example.is_leaf


def kind_of(variable: Any, found: list[Any]) -> Any:
    """It adds the tensors and symbolic sizes to `found`. A value that the trace has only passed on stays unguarded."""
    if not variable.is_realized() and not hasattr(variable.peek_value(), "shape"):
        return _by_source(variable)
    variable = variable.realize()
    kind = type(variable)
    if kind is ConstantVariable:
        return identity_of(variable.value)
    if kind is SymNodeVariable:
        found.append(variable)
        return expression_of(variable.sym_num)
    if kind is TensorVariable:
        found.append(variable)
        return variable.class_type, kind_of_tensor(node_of(variable).meta["example_value"])
    if variable.source is not None:
        return _by_source(variable)
    if kind in (TupleVariable, ListVariable):
        return kind, *(kind_of(item, found) for item in variable.items)
    if kind is ConstDictVariable:
        return kind, *((kind_of(key.vt, found), kind_of(item, found)) for key, item in variable.items.items())
    raise UnrepeatableError


def _by_source(variable: Any) -> Any:
    if variable.source is None:
        raise UnrepeatableError
    return variable.source.name


def node_of(variable: Any) -> Node:
    node: Node = variable.as_proxy().node
    return node


def result_of(variable: Any, effects: Any, is_new: Callable[[Any], bool]) -> Any:
    """Its tuples and lists, with a node for each tensor. The caller may go on to change the variable."""
    if not variable.is_realized():
        raise UnrepeatableError
    variable = variable.realize()
    kind = type(variable)
    if kind is TensorVariable and variable not in effects.store_attr_mutations:
        return node_of(variable)
    if kind is ConstantVariable:
        return _Constant(variable.value)
    if variable.source is None and (kind is TupleVariable or (kind is ListVariable and is_new(variable))):
        return variable.python_type()(result_of(item, effects, is_new) for item in variable.items)
    raise UnrepeatableError


class _Constant:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


def variable_for(result: Any, tensor_for: Callable[[Node], Any]) -> Any:
    """The reverse of `result_of`."""
    if type(result) is _Constant:
        return ConstantVariable.create(result.value)
    if isinstance(result, Node):
        return tensor_for(result)
    items = [variable_for(item, tensor_for) for item in result]
    return TupleVariable(items) if type(result) is tuple else ListVariable(items, mutation_type=ValueMutationNew())

"""Python's protocols that Dynamo imitates only in part: copying, `in`, the order of sets, properties and generators.

Each is traced as plain Python that does the same, or is a graph break.
"""

import contextlib
import copy
import dis
import inspect
import operator
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstDictVariable,
    SetVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    lists,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.lists import DequeVariable, ListVariable, TupleVariable

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, function_behind, inline
from opweave.capture.dynamo.faithful.objects import can_be_guarded
from opweave.capture.places import is_own_code

_CHANGE_A_COPY = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__", "__slots__")
_DROP_THE_BOUND = ("copy", "__copy__", "__add__", "__mul__", "__rmul__")
_MISREAD_OPERANDS = {operator.mul: deque, operator.imul: deque, operator.or_: Counter}


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    called = function_behind(function)
    if called is vars(copy)["_reconstruct"] and not _is_copied_by_its_attributes(args[0].python_type()):
        raise DepartureError(f"it copies an object of the class {args[0].python_type().__name__}")
    if _may_leave_a_handler_open(function.realize()) and tx.f_code.co_filename != contextlib.__file__:
        raise DepartureError("it calls a generator with try or with, whose cleanup a graph may skip")
    if stand_in := _stand_in_for(called, args, kwargs):
        args = [function, *args] if stand_in is _extreme else args
        function = UserFunctionVariable(stand_in)  # type: ignore[arg-type]
    original(tx, function, args, kwargs)


def _is_copied_by_its_attributes(kind: type) -> bool:
    """Dynamo copies `__dict__` alone, and would lose the items of a `state_dict()`."""
    bases = kind.__mro__[:-1]
    has_own_way = any(vars(base).get(name) for base in bases for name in _CHANGE_A_COPY)
    return not has_own_way and all(base.__module__ != "builtins" for base in bases)


def _may_leave_a_handler_open(callee: Any) -> bool:
    if not isinstance(callee, BaseUserFunctionVariable):
        return False
    try:
        code = callee.get_code()
    except (AttributeError, NotImplementedError):  # Partials and the like have none.
        return False
    if not (code.co_flags & inspect.CO_GENERATOR and is_own_code(code.co_filename)):
        return False
    return any(instruction.opname == "PUSH_EXC_INFO" for instruction in dis.get_instructions(code))


def _stand_in_for(called: Any, args: Args, kwargs: Kwargs) -> Callable[..., Any] | None:
    if (called is min or called is max) and len(args) == 1 and list(kwargs) == ["key"]:
        return None if kwargs["key"].is_constant_none() else _extreme
    if called is hasattr and len(args) == 2 and _is_property(*args):
        return _has_attribute
    if called is getattr and len(args) == 3 and _is_property(*args[:2]):
        return _attribute_or_default
    return None


def _is_property(owner: Any, name: Any) -> bool:
    """Dynamo's guard would run it again on every call, and with it a spectral norm's power iteration."""
    if not (isinstance(owner.realize(), UserDefinedObjectVariable) and name.is_python_constant()):
        return False
    return isinstance(inspect.getattr_static(owner.python_type(), str(name.as_python_constant()), None), property)


def _has_attribute(owner: Any, name: str) -> bool:
    try:
        getattr(owner, name)
    except AttributeError:
        return False
    return True


def _attribute_or_default(owner: Any, name: str, default: Any) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        return default


def _extreme(function: Any, items: Any, key: Callable[[Any], Any]) -> Any:
    """Dynamo calls `key` outside the trace, which drops its effects."""
    rated = [(key(item), item) for item in items]
    if not rated:
        return function(rated)  # Python's own error.
    best = rated[0]
    for other in rated[1:]:
        if other[0] > best[0] if function is max else other[0] < best[0]:
            best = other
    return best[1]


def _search(original: Any, items: Any, wanted: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo looks for a constant only among the constants, and misses a size, a changing number or a tensor."""
    items = list(items)
    if not wanted.is_python_constant() or wanted.is_constant_none() or all(i.is_python_constant() for i in items):
        return original(items, wanted, tx, *args, **kwargs)
    return inline(tx, _is_among, wanted, *items)


def _is_among(wanted: Any, *items: Any) -> bool:
    for item in items:  # noqa: SIM110 Dynamo's `any` is a stand-in too.
        if item == wanted:
            return True
    return False


def _call_builtin(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    kind = _MISREAD_OPERANDS.get(builtin.fn)
    containers = [arg for arg in args if kind and isinstance(arg.realize(), DequeVariable | UserDefinedObjectVariable)]
    if kind and any(container.python_type() is kind for container in containers):
        raise DepartureError(f"it applies {builtin.fn.__name__} to a {kind.__name__}")
    return original(builtin, tx, args, kwargs)


def _wrap_deque(original: Any, wrapper: Any, value: Any) -> Any:
    if type(value) is deque and can_be_guarded(wrapper.source):
        install_guard(AttrSource(wrapper.source, "maxlen").make_guard(GuardBuilder.CONSTANT_MATCH))
    return original(wrapper, value)


def _extended(sequence: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dynamo's own `__iadd__` forgets that the sequence has changed."""
    sequence.call_method(tx, "extend", args, kwargs)
    return sequence


def _call_deque_method(original: Any, queue: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "__iadd__":
        return _extended(queue, tx, args, kwargs)
    if name in _DROP_THE_BOUND and not queue.maxlen.is_constant_none():
        raise DepartureError("it copies a deque that has a maxlen")
    return original(queue, tx, name, args, kwargs)


def _call_set_method(original: Any, members: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "pop":
        raise DepartureError("it pops from a set")
    return original(members, tx, name, args, kwargs)


def _iterate_set(original: Any, members: Any, tx: Any) -> Any:
    """Dynamo's sets keep the order of insertion. Python's go by their items' hashes."""
    is_real = members.source is not None and not tx.output.side_effects.is_modified(members)
    if not is_real and members.python_type() in (set, frozenset) and members.is_python_constant():
        keys = {key.vt.as_python_constant(): key for key in members.items}
        members.items = {keys[value]: members.items[keys[value]] for value in set(iter(keys))}
    return original(members, tx)


def _call_list_method(original: Any, sequence: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "__iadd__":
        return _extended(sequence, tx, args, kwargs)
    # Dynamo's `extend`, and so `list()`, would take the items of a set or a dictionary without iterating.
    if name == "extend" and len(args) == 1 and isinstance(args[0].realize(), SetVariable | ConstDictVariable):
        args = [TupleVariable(args[0].unpack_var_sequence(tx))]
    return original(sequence, tx, name, args, kwargs)


OVERRIDES: tuple[Override, ...] = (
    (ListVariable, "call_method", _call_list_method),
    (InstructionTranslatorBase, "call_function", _call),
    (BuiltinVariable, "call_function", _call_builtin),
    (VariableBuilder, "_wrap", _wrap_deque),
    (DequeVariable, "call_method", _call_deque_method),
    (SetVariable, "call_method", _call_set_method),
    (SetVariable, "unpack_var_sequence", _iterate_set),
)
if hasattr(SetVariable, "tp_iter_impl"):  # Older releases iterate through `unpack_var_sequence`.
    OVERRIDES += ((SetVariable, "tp_iter_impl", _iterate_set),)
if hasattr(lists, "iter_contains"):
    OVERRIDES += ((lists, "iter_contains", _search),)

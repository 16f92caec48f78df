"""Describes objects in words that are the same in every process: functions by their code, classes by their methods.

Dynamo guards such objects by their addresses. A stored frame is used only if their descriptions are as they were.
"""

import enum
import logging
import re
import sys
import types
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from opweave.capture.places import is_own_code
from opweave.machine.software import digest_of

_VALUES = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented), torch.Size)
_VALUES += (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)  # type: ignore[assignment]
_NAMED_BY_REPR = (np.generic, np.dtype, re.Pattern, torch._ops.OpOverload, torch._ops.OpOverloadPacket, np.ufunc)
_NAMED_BY_REPR += (torch._ops.HigherOrderOperator, torch.nn.attention.SDPBackend)  # type: ignore[assignment]
_OF_C = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_OF_C += (types.GetSetDescriptorType, types.MemberDescriptorType)  # type: ignore[assignment]
# All that a trace reads from these has a guard of its own.
_READ_THROUGH_GUARDS = (Optimizer, torch.nn.Module, logging.Logger, dict, list)
_DEFINED_IN_PYTHON = 1 << 9  # CPython's flag for a class on the heap.


class UnstorableError(Exception):
    """Another process could not tell whether this capture fits."""


class Describer:
    """Two descriptions are comparable if their describers were asked for the same things in the same order."""

    def __init__(self) -> None:
        self.codes: set[types.CodeType] = set()  # All that the descriptions so far cover.
        self.modules: set[str] = set()  # Where their classes were defined.
        self._known: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        """It also tells two objects that look alike from one that is met twice."""
        kind = type(value)
        if kind in _VALUES:
            return repr(value)
        if kind in (tuple, set, frozenset, slice):
            return self._items(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, (number := f"#{len(self._known)}")
            self._known[id(value)] = value, digest_of(number, self._described(value))
        return self._known[id(value)][1]

    def contents(self, value: Any) -> str:
        """For a guard that compares with `==`."""
        return self._items(value) if type(value) in (list, type({}.keys())) else self(value)

    def _items(self, value: Any) -> str:
        if type(value) in (set, frozenset):
            items = sorted(Describer()(item) for item in value)
        else:
            items = list(map(self.contents, (value.start, value.stop, value.step) if type(value) is slice else value))
        return f"{type(value).__name__}({', '.join(items)})"

    def _described(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.CodeType:
            self.codes.add(value)
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars, value.co_qualname
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_posonlyargcount, value.co_flags
            lines = value.co_firstlineno, value.co_linetable  # Errors and reports name the user's lines.
            return value.co_code, value.co_exceptiontable, self(value.co_consts), names, counts, lines
        if kind is types.FunctionType:
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            return value.__module__, self(value.__code__), list(filter(_is_plain_value, defaults))
        if issubclass(kind, types.ModuleType):
            return value.__name__
        return self(kind), self._instance(value)

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if kind in (types.BuiltinFunctionType, types.MethodWrapperType, *_OF_C):
            return getattr(value, "__module__", None), value.__qualname__
        if kind in (types.MethodType, classmethod, staticmethod):
            return self(value.__func__)
        if kind is property:
            return self((value.fget, value.fset, value.fdel))
        if kind is partial:
            return self((value.func, value.args, *value.keywords.items()))
        if issubclass(kind, enum.Enum):
            return value.name, self.contents(value.value)
        if issubclass(kind, tuple):
            return self._items(value)
        if issubclass(kind, torch.Tensor):
            return value.dtype, value.device, value.shape, value.stride(), value.requires_grad
        if issubclass(kind, _NAMED_BY_REPR) or kind.__module__ in ("typing", "types"):
            return repr(value)
        if kind is weakref.ref:
            return self(value())
        if kind.__name__ == "_lru_cache_wrapper":
            return self(value.__wrapped__)
        if kind is object or issubclass(kind, _READ_THROUGH_GUARDS) or getattr(value, "__dict__", None) == {}:
            return None
        raise UnstorableError(f"it depends on one particular {kind.__qualname__}")

    def _class(self, kind: type) -> Any:
        """An installed class is known by its file. Its methods that a trace has used have guards too."""
        self.modules.add(module := str(kind.__module__))
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        own = kind.__flags__ & _DEFINED_IN_PYTHON and is_own_code(file)
        members = {name: self._member(member) for name, member in vars(kind).items()} if own else None
        return module, kind.__qualname__, self(kind.__bases__), members

    def _member(self, member: Any) -> Any:
        if type(member) in (types.FunctionType, classmethod, staticmethod, property):
            return self(member)
        return member if _is_plain_value(member) else None


def _is_plain_value(value: Any) -> bool:
    return type(value) in _VALUES or (type(value) is tuple and all(map(_is_plain_value, value)))

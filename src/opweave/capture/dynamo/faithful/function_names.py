"""Gives a function a name by which Dynamo's guards and bytecode find it, when no argument or global leads to it.

The name says where the function is defined, so it means the same in another process. One that cannot be found that way
gets a name that no other process has.
"""

import sys
import uuid
import weakref
from types import FunctionType
from typing import Any

from opweave.capture.hooks import wrapped_functions


class _Functions:
    """Its attributes are weak references."""

    def __getattr__(self, name: str) -> Any:
        if (function := _function_at(name)) is None:
            raise AttributeError(name)
        _register(name, function)
        return vars(self)[name]


functions = _Functions()
_names: weakref.WeakKeyDictionary[FunctionType, str] = weakref.WeakKeyDictionary()


def name_for(function: FunctionType) -> str:
    """The same in every trace, since Dynamo remembers by name which numbers change."""
    if function not in _names:
        path = f"{function.__module__}:{function.__qualname__}".replace(".", "/")  # Dynamo would split at dots.
        names = (f"{path}:{depth}" for depth in range(len(_wrappers_at(path))))
        free = [name for name in names if _function_at(name) is function and name not in vars(functions)]
        _register(free[0] if free else f"function_{uuid.uuid4().hex}", function)
    return _names[function]


def _register(name: str, function: FunctionType) -> None:
    _names[function] = name
    setattr(functions, name, weakref.ref(function, lambda _: vars(functions).pop(name, None)))


def _function_at(name: str) -> FunctionType | None:
    path, _, depth = name.rpartition(":")
    wrappers = _wrappers_at(path)
    return wrappers[int(depth)] if depth.isdigit() and int(depth) < len(wrappers) else None


def _wrappers_at(path: str) -> list[FunctionType]:
    module, _, qualified = path.replace("/", ".").partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return wrapped_functions(getattr(found, "__func__", found))

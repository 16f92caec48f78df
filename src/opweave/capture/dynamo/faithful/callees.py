"""Dynamo does not look inside `F.relu`, and so would not notice that someone has replaced `torch.relu`."""

import sys
from collections.abc import Iterator
from itertools import product
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override

_OWN_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "typing_extensions", "opweave"})


def _call_torch_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(function.value, FunctionType) and _package_of(function.value) == "torch":
        guarded = vars(tx.output).setdefault("_opweave_callees", set())
        for module, name, callee in _callees_of(function.value, guarded):
            if isinstance(callee, FunctionType) and _package_of(callee) not in _OWN_PACKAGES:
                raise DepartureError(f"{module}.{name} has been replaced, and PyTorch calls it where Dynamo cannot see")
            install_guard(AttrSource(tx.import_source(module), name).make_guard(GuardBuilder.ID_MATCH))
    return original(function, tx, args, kwargs)


def _callees_of(function: FunctionType, seen: set[Any]) -> Iterator[tuple[str, str, Any]]:
    """The functions of its own module and of `torch` that it names, and those that the former name in turn."""
    if function in seen or function.__globals__["__name__"] not in sys.modules:
        return
    seen.add(function)
    names = function.__code__.co_names
    homes = [function.__globals__, vars(torch)] if "torch" in names else [function.__globals__]
    for home, name in product(homes, names):
        callee = home.get(name)
        if isinstance(callee, FunctionType | BuiltinFunctionType):
            yield home["__name__"], name, callee
        if isinstance(callee, FunctionType) and callee.__globals__ is function.__globals__:
            yield from _callees_of(callee, seen)


def _package_of(function: FunctionType) -> str:
    """`functools.wraps` copies `__module__`, but not the globals."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


OVERRIDES: tuple[Override, ...] = ((TorchInGraphFunctionVariable, "call_function", _call_torch_function),)

"""Departures from Python that only torch 2.11 or 2.12 has."""

import inspect
from enum import Enum
from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    ConstantVariable,
    RangeVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.misc import GetAttrVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.dynamo.faithful.departure import Args, Kwargs, Override
from opweave.capture.dynamo.faithful.dictionaries import guard_attribute
from opweave.capture.dynamo.faithful.objects import can_be_guarded


def _call_range_method(original: Any, numbers: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    """`in` would give a count."""
    result = original(numbers, tx, name, args, kwargs)
    return ConstantVariable.create(bool(result.as_python_constant())) if name == "__contains__" else result


def _call_torch(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """Every trace would pass for an export, which makes transformers choose other attention kernels."""
    if function.value is torch.compiler.is_exporting:
        return ConstantVariable.create(False)
    return original(function, tx, args, kwargs)


def _call_method_of_attributes(original: Any, read: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    """Nothing would guard whether a name is in an object's `__dict__`."""
    asks = read.name == "__dict__" and name in ("__contains__", "__getitem__", "get") and args
    if asks and isinstance(read.obj, UserDefinedObjectVariable):
        guard_attribute(read.obj, args[0])
    return original(read, tx, name, args, kwargs)


def _read_from_class(original: Any, kind: Any, tx: Any, name: str) -> Any:
    """Nothing would guard a number, a text or a member of an enum that a class holds."""
    found = inspect.getattr_static(kind.value, name, kind)
    if can_be_guarded(kind.source) and (ConstantVariable.is_literal(found) or isinstance(found, Enum)):
        return VariableTracker.build(tx, found, AttrSource(kind.source, name))
    return original(kind, tx, name)


OVERRIDES: tuple[Override, ...] = ()
if torch.__version__ < "2.13":
    OVERRIDES += ((RangeVariable, "call_method", _call_range_method),)
if torch.__version__ < "2.12":
    OVERRIDES += (
        (TorchInGraphFunctionVariable, "call_function", _call_torch),
        (GetAttrVariable, "call_method", _call_method_of_attributes),
        (UserDefinedClassVariable, "var_getattr", _read_from_class),
    )

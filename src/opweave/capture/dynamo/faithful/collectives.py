"""A graph break at each of the user's collectives, so that Python makes the call as it is written.

Dynamo would put a functional collective in its place, which has a gradient where the user's has none. A program could
also reorder it, or repeat it in a dry run, while the other ranks do not.
"""

from typing import Any

from torch._dynamo.variables import UserFunctionVariable, script_object
from torch._dynamo.variables.functions import CollectiveFunctionRewriteVariable, SkipFunctionVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.communication import (
    is_collective_function,
    is_collective_operator,
    names_a_collective,
    note_traced,
)
from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override
from opweave.capture.private_api import READ_ATTRIBUTE


def _departure_at(collective: str) -> DepartureError:
    note_traced(collective)
    return DepartureError(f"it calls the collective {collective}()")


def _call_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    called = function.value if isinstance(function, SkipFunctionVariable) else function.fn
    if is_collective_function(called):
        raise _departure_at(called.__name__)
    return original(function, tx, args, kwargs)


def _call_operator(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if is_collective_operator(function.value):
        raise _departure_at(str(function.value))
    return original(function, tx, args, kwargs)


def _read_from_group(original: Any, group: Any, tx: Any, name: str) -> Any:
    """Dynamo makes an error, and no graph break, of a process group's own methods."""
    if names_a_collective(name):
        raise _departure_at(name)
    return original(group, tx, name)


_GROUP_VARIABLE = vars(script_object).get("CustomClassObjectVariable") or script_object.TorchScriptObjectVariable
OVERRIDES: tuple[Override, ...] = (
    (UserFunctionVariable, "call_function", _call_function),
    (SkipFunctionVariable, "call_function", _call_function),
    (TorchInGraphFunctionVariable, "call_function", _call_operator),
    (CollectiveFunctionRewriteVariable, "call_function", _call_function),
    (_GROUP_VARIABLE, READ_ATTRIBUTE, _read_from_group),
)

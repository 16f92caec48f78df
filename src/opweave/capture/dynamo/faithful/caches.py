"""Dynamo traces a function under `functools.lru_cache` as if it had no cache.

That is the same only if the function changes nothing, computes no tensor, and gives an immutable value equal to the
cached one. Libraries have many such, which look up versions and flags; any other is called for real.
"""

import types
from typing import Any

import torch

from opweave.capture.dynamo.faithful.departure import DepartureError

_IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device),
    *(type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType),
)
_REASON = "it calls a function whose results are cached, by functools.lru_cache or cache"


def call_cached(original: Any, function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    wrapper = function.wrapper_obj
    if not hasattr(wrapper, "cache_info") or str(wrapper.__module__).partition(".")[0] == "torch":
        return original(function, tx, args, kwargs)
    effects, nodes = tx.output.side_effects, len(tx.output.graph.nodes)
    changed: list[Any] = []
    allowed = effects.check_allowed_side_effect

    def note_change(item: Any) -> Any:
        changed.append(item)
        return allowed(item)

    effects.check_allowed_side_effect = note_change
    try:
        result = original(function, tx, args, kwargs)
    finally:
        vars(effects).pop("check_allowed_side_effect", None)
    is_pure = len(tx.output.graph.nodes) == nodes and all(item.source is None for item in changed)
    if not is_pure or not _equals_cached(result, wrapper, [*function.self_args(), *args], kwargs):
        raise DepartureError(_REASON)
    return result


def _equals_cached(result: Any, wrapper: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    try:
        traced = result.as_python_constant()
        real_args, real_kwargs = list(map(_real, args)), {name: _real(item) for name, item in kwargs.items()}
    except NotImplementedError:
        return False
    try:
        return _is_immutable(traced) and bool(wrapper(*real_args, **real_kwargs) == traced)
    except TypeError:  # An argument cannot be hashed, and the real call will say so.
        return False


def _real(variable: Any) -> Any:
    variable = variable.realize()
    if variable.source is not None and hasattr(variable, "value"):
        return variable.value
    return variable.as_python_constant()


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)

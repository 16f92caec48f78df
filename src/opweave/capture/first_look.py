"""Tells most jobs apart at a glance, for the names of the cache's entries. It proves nothing."""

from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from opweave.capture.descriptions import Describer
from opweave.machine.cores import processor
from opweave.machine.software import digest_of, own_key

_DEPTH = 3


def software_key() -> str:
    """The processor decides which kernels torch chooses."""
    return digest_of(own_key(), torch.__version__, torch.version.git_version, processor())


def first_look(value: Any, depth: int = _DEPTH) -> Any:
    kind = type(value)
    if kind is MethodType:
        return first_look(value.__func__, depth), first_look(value.__self__, depth)
    if issubclass(kind, torch.nn.Module):
        layers = [type(layer).__name__ for layer in torch.nn.Module.modules(value)]
        weights = [weight for weight in torch.nn.Module.parameters(value) if type(weight) is torch.nn.Parameter]
        return digest_of(layers, [weight.shape for weight in weights])
    if kind is CodeType:
        return Describer()(value)
    if kind is FunctionType:
        return Describer()(value.__code__), [first_look(item, 0) for item in _named_in(value)] if depth else None
    parts = value if kind in (tuple, list) else ()
    if kind is dict or str(kind.__module__).startswith("opweave."):
        parts = (value if kind is dict else getattr(value, "__dict__", {})).values()
    # A log grows from call to call, so only the kinds of a sequence's items count.
    return kind.__name__, list(dict.fromkeys(repr(first_look(part, depth - 1)) for part in parts)) if depth else None


def _named_in(function: FunctionType) -> list[Any]:
    """The models and functions among its globals and in its closure."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Its variable has no value yet.
            continue
    return [value for value in values if issubclass(type(value), torch.nn.Module | FunctionType)]

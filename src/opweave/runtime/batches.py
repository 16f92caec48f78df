"""The tensors among a call's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

Shapes = Sequence[Sequence[int]]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [] if value.is_nested else [value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def batch_size(*arguments: Any) -> int | None:
    """The first dimension of the first tensor."""
    return next((len(tensor) for tensor in tensors_in(arguments) if tensor.dim()), None)


def batch_shapes(*arguments: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_in(arguments))


def outline_of(value: Any, path: str = "") -> dict[str, Any]:
    """Each tensor's shape and each number, by its path in Python's notation."""
    if isinstance(value, torch.Tensor):
        return {} if value.is_nested else {path: tuple(value.shape)}
    if type(value) in (int, float):
        return {path: value}
    steps: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        steps = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        steps = [(f"[{number}]", item) for number, item in enumerate(value)]
        steps += [(f".{name}", item) for name, item in zip(getattr(value, "_fields", ()), value, strict=False)]
    return {name: found for step, item in steps for name, found in outline_of(item, path + step).items()}

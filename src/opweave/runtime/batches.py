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

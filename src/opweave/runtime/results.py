"""What `loss_fn` returns."""

import copy
import dataclasses
from collections.abc import MutableMapping
from typing import Any

import torch

from opweave.core.errors import OpweaveError


def check_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor):
        raise OpweaveError(
            'loss_fn must return the loss as a tensor: alone, first in a tuple, or under "loss" in a mapping. '
            f"It gave {type(loss).__name__} there."
        )
    if loss.numel() != 1:
        raise OpweaveError(f"loss_fn must return a mean loss, but the loss has shape {tuple(loss.shape)}.")
    if loss.is_complex():  # With the type of `backward()`'s own error.
        raise RuntimeError(f"loss_fn must return a real loss, but its type is {loss.dtype}.")
    if not loss.requires_grad:
        raise OpweaveError("The loss depends on nothing that requires a gradient. Is the model frozen, or no_grad on?")


def detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if isinstance(value, tuple | list):
        items = [detached(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        parts, assign = dict(value), type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        assign = object.__setattr__
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := detached(old)) is not old}
    result = copy.copy(value) if changed else value
    for key, new in changed.items():
        assign(result, key, new)
    return result


def scaled(ones: torch.Tensor, loss_scale: float) -> torch.Tensor:
    """The loss's gradient. A scale beyond float16 must give inf, so that a scaler skips. A fill would raise."""
    return ones if loss_scale == 1 else ones.mul_(loss_scale)

"""The settings of a thread that a graph turns on and off by calls, where the user's code has `with`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import _cur_sdpa_kernel_backends, _sdpa_kernel

SET_MODES = frozenset({"_set_grad_enabled", "_enter_autocast", "_enter_inference_mode", "_sdpa_kernel"})


def ambient_modes() -> tuple[Any, ...]:
    autocasts = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), *autocasts


@contextmanager
def modes_restored(only_on_error: bool = False) -> Iterator[None]:
    has_gradients, *autocasts = ambient_modes()
    nesting, attention = _autocast_nesting(), _cur_sdpa_kernel_backends()

    def restore() -> None:
        torch.set_grad_enabled(has_gradients)
        for kind, (is_enabled, dtype) in zip(("cpu", "cuda"), autocasts, strict=True):
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        while _autocast_nesting() > nesting:
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
        _sdpa_kernel(attention)

    try:
        yield
    except BaseException as error:
        _leave_inference_modes(error)
        restore()
        raise
    if not only_on_error:
        restore()


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _leave_inference_modes(error: BaseException) -> None:
    """Each lasts as long as its guard, which is among the values of the graph's frame or of its interpreter."""
    guards: dict[int, Any] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, torch.fx.GraphModule | torch.fx.Interpreter):
            values = owner.env if isinstance(owner, torch.fx.Interpreter) else frame.f_locals
            guards |= {id(value): value for value in values.values() if isinstance(value, torch._C._InferenceMode)}
    for guard in reversed(guards.values()):
        guard.__exit__(None, None, None)

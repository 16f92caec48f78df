"""What this thread is in the middle of: modes and hooks that watch operators, and a running backward pass."""

import operator
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from opweave.capture.hooks import is_torchs_own

WATCHED = (
    "calls under anomaly detection, forward-mode AD, a dispatch or function mode, "
    "saved-tensor hooks (such as an outer checkpoint), or a replaced backward()"
)
# These choose operators or kernels without Dynamo's guards knowing.
_KERNEL_SETTINGS: tuple[Callable[[], Any], ...] = (
    os.getpid,  # A forked child has no loaded programs.
    torch._C._get_mkldnn_enabled,
    torch._C._get_cudnn_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
    torch._C._get_sdp_priority_order,
)
_SETTINGS_OF_THE_THREAD: tuple[Callable[[], Any], ...] = (
    partial(torch._C._autograd._top_saved_tensors_default_hooks, True),
    torch._C._len_torch_dispatch_stack,
    torch._C._len_torch_function_stack,
    torch.is_anomaly_enabled,
    *_KERNEL_SETTINGS,
)


def kernel_settings() -> tuple[Hashable, ...]:
    *switches, attention_order = map(operator.call, _KERNEL_SETTINGS)
    return *switches, *attention_order


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_being_watched() -> bool:
    """Whether something expects to see each operator or saved tensor, which the executor would hide from it."""
    saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    carries_tangents = torch.autograd.forward_ad._current_level >= 0
    modes = torch._C._len_torch_dispatch_stack()
    return bool(modes or saved_tensor_hooks or carries_tangents or torch.is_anomaly_enabled())


def is_backward_watched() -> bool:
    """A program never calls `backward()`, so neither a replacement nor a function mode would see it."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    is_replaced = not (is_torchs_own(torch.Tensor.backward) and is_torchs_own(torch.autograd.backward))
    return is_being_watched() or is_replaced or any(type(mode) is not DeviceContext for mode in modes)


def surroundings() -> list[Any]:
    """All that `is_backward_watched` and `kernel_settings` look at, in a form that is quick to make and to compare."""
    method, function = torch.Tensor.backward, torch.autograd.backward
    found = [*map(operator.call, _SETTINGS_OF_THE_THREAD), torch.autograd.forward_ad._current_level]
    return [*found, method, function, *map(getattr, (method, function), ("__code__", "__code__"), (None, None))]


def backward_is_partial() -> bool:
    """Whether the running backward pass asks for chosen gradients, as `torch.autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def when_backward_ends(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)

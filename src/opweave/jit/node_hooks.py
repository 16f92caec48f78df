"""Hooks on the `grad_fn` of a region's output. That node is ours, so they see other gradients than in eager."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opweave.core.errors import OpweaveError

Function = TypeVar("Function", bound=type[torch.autograd.Function])
_CHANGES_GRADIENTS = (
    "A hook on the grad_fn of a compiled model's output has changed the gradients that it was given. That node stands "
    "for the whole model, so they are not the ones that eager would give it. Use Tensor.register_hook or "
    "Module.register_full_backward_hook instead."
)


def with_read_only_hooks(function: Function) -> Function:
    function._backward_cls.register_hook = _register_hook  # type: ignore[attr-defined]
    return function


def _register_hook(node: Any, hook: Callable[..., Any]) -> Any:
    def read_only(of_inputs: tuple[Any, ...], of_outputs: tuple[Any, ...]) -> None:
        gradients = [gradient for gradient in of_inputs if gradient is not None]
        versions = [gradient._version for gradient in gradients]
        result = hook(of_inputs, of_outputs)
        is_replaced = result is not None and list(map(id, result)) != list(map(id, of_inputs))
        if is_replaced or versions != [gradient._version for gradient in gradients]:
            raise OpweaveError(_CHANGES_GRADIENTS)

    return torch._C._FunctionBase.register_hook(node, read_only)

"""Finds Python that eager would run in the backward pass or the update, and that a program would skip."""

import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

# The stand-ins of `enable()` pass on every call that comes from our other front ends.
_TORCHS_PLACES = (f"{Path(torch.__file__).parent}/", str(Path(__file__).parents[1] / "api" / "auto" / "patches.py"))


def is_torchs_own(function: Any) -> bool:
    """By where its code is, through every wrapper: `functools.wraps` copies names and marks."""
    while function is not None:
        if type(function) is not types.FunctionType or not function.__code__.co_filename.startswith(_TORCHS_PLACES):
            return False
        function = function.__dict__.get("__wrapped__")
    return True


def wrapped_functions(function: Any) -> list[types.FunctionType]:
    """Those whose code `is_torchs_own` looks at."""
    if type(function) is not types.FunctionType:
        return []
    return [function, *wrapped_functions(function.__dict__.get("__wrapped__"))]


def are_plain_leaves(tensors: Sequence[torch.Tensor]) -> bool:
    """Dynamo's guards miss hooks on tensors, and weights that were tied after it looked."""
    for tensor in tensors:
        may_have_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor._use_count() > 1  # type: ignore[attr-defined]
        if not tensor.is_leaf or (may_have_hooks and has_gradient_hooks(tensor)):
            return False
    return len(set(map(id, tensors))) == len(tensors)


def has_users_hooks(tensors: Sequence[torch.Tensor]) -> bool:
    """Ours, which follow an eager backward pass for a parallel strategy, look at nothing of the user's."""
    tables = (table for tensor in tensors for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks))
    functions = (getattr(hook, "func", hook) for table in tables if table for hook in table.values())
    return any(not str(getattr(function, "__module__", "")).startswith("opweave.") for function in functions)


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks:
        return True
    # The node that accumulates the gradient exists only while someone holds it, and then it holds the tensor.
    is_held: bool = leaf._use_count() > 1  # type: ignore[attr-defined]
    return is_held and leaf.requires_grad and _has_node_hooks(leaf)


def _has_node_hooks(leaf: torch.Tensor) -> bool:
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    return bool(hooks_beside(node.register_hook(_nothing)) or hooks_beside(node.register_prehook(_nothing)))


def hooks_beside(handle: Any) -> dict[int, Any]:
    """Removes a hook of ours. Returns the table that it was in, which later hooks of that kind join too."""
    hooks: dict[int, Any] = handle.hooks_dict_ref()
    handle.remove()
    return hooks


def hooks_on_gradient(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """For the result of an operator: the tables of the hooks that see its gradient, now and later."""
    assert tensor.grad_fn is not None
    return [hooks_beside(tensor.register_hook(_nothing)), hooks_beside(tensor.grad_fn.register_prehook(_nothing))]


def _nothing(*_: Any) -> None:
    return None

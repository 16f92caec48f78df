"""The nodes that stand for training's own calls in Dynamo's graph. Run plainly, each does what the user's call does.

An optimizer is named by its id, which Dynamo guards. Its parameters come with it, so that they are the graph's inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule
from torch.optim import Optimizer

Tensors = Sequence[torch.Tensor]
Setting = tuple[int, int, str, Any]  # An optimizer, the number of its group, a name and a value.
optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()


class OptimizerKey(int):
    """FX takes it for a number, and a stored graph can tell it from the others."""


def key_of(optimizer: Optimizer) -> OptimizerKey:
    optimizers[id(optimizer)] = optimizer
    return OptimizerKey(id(optimizer))


def backward(
    tensors: Tensors, seeds: Any, retain_graph: bool | None, create_graph: bool, inputs: Tensors | None
) -> None:
    torch.autograd.backward(tensors, seeds, retain_graph, create_graph, inputs=inputs)


def zero_gradients(leaves: Tensors, set_to_none: bool) -> None:
    for leaf in leaves:
        if set_to_none:
            leaf.grad = None
        elif leaf.grad is not None:
            clear_in_place(leaf.grad)


def clear_in_place(gradient: torch.Tensor) -> None:
    if gradient.grad_fn is None:
        gradient.requires_grad_(False)
    else:
        gradient.detach_()
    gradient.zero_()


def gradient_of(leaf: torch.Tensor) -> torch.Tensor | None:
    return leaf.grad


def assign_gradient(leaf: torch.Tensor, gradient: torch.Tensor | None) -> None:
    leaf.grad = gradient


def clip_norm(leaves: Tensors, max_norm: float, norm_type: float) -> torch.Tensor:
    return torch.nn.utils.clip_grad_norm_(leaves, max_norm, norm_type)


def clip_values(leaves: Tensors, limit: float) -> None:
    torch.nn.utils.clip_grad_value_(leaves, limit)


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    tensor.data = data


def step(optimizer: int, parameters: Tensors, settings: Sequence[Setting]) -> None:
    with_settings(settings, optimizers[optimizer].step)


def with_settings(settings: Sequence[Setting], run: Callable[..., Any], *args: Any) -> Any:
    """Dynamo makes the function's own assignments after the graph, from the old values. So those come back."""
    if not settings:
        return run(*args)
    groups = [optimizers[optimizer].param_groups[group] for optimizer, group, _, _ in settings]
    originals = [group.copy() for group in groups]
    for group, (_, _, name, value) in zip(groups, settings, strict=True):
        group[name] = value
    try:
        return run(*args)
    finally:
        for group, original in zip(groups, originals, strict=True):
            group.clear()
            group.update(original)


def require_gradient(tensor: torch.Tensor, flag: bool) -> None:
    tensor.requires_grad_(flag)


ON_GRADIENTS = frozenset(
    {backward, zero_gradients, gradient_of, assign_gradient, assign_data, clip_norm, clip_values, step}
)


def touches_gradients(module: GraphModule) -> bool:
    return any(node.op == "call_function" and node.target in ON_GRADIENTS for node in module.graph.nodes)

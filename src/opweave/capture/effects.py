"""The nodes that stand for training's own calls in Dynamo's graph. Run plainly, each does what the user's call does.

An optimizer is named by its id, which Dynamo guards. Its parameters come with it, so that they are the graph's inputs.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx import GraphModule
from torch.optim import Optimizer

Tensors = Sequence[torch.Tensor]
optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()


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


def step(optimizer: int, parameters: Tensors) -> None:
    optimizers[optimizer].step()


def configure(optimizer: int, group: int, name: str, value: Any) -> None:
    """Dynamo makes the function's own assignment only after the graph, which is too late for `step`."""
    optimizers[optimizer].param_groups[group][name] = value


def require_gradient(tensor: torch.Tensor, flag: bool) -> None:
    tensor.requires_grad_(flag)


def read_number(tensor: torch.Tensor) -> Any:
    return tensor.item()


ON_GRADIENTS = frozenset({backward, zero_gradients, gradient_of, assign_gradient, clip_norm, clip_values, step})


def touches_gradients(module: GraphModule) -> bool:
    return any(node.op == "call_function" and node.target in ON_GRADIENTS for node in module.graph.nodes)

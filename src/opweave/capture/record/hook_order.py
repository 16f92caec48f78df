"""Runs the hooks on weights in eager's order. It decides what they learn if they draw noise or share state."""

from collections.abc import Sequence
from typing import Any

import torch


def hook_order_of(leaves: Sequence[torch.Tensor], nodes: Sequence[Any]) -> tuple[int, ...]:
    """By position. `nodes` are autograd's, oldest first; a leaf's gradient is complete after its oldest reader's."""
    positions = {id(leaf): position for position, leaf in enumerate(leaves)}
    reached = (getattr(earlier, "variable", None) for node in nodes for earlier, _ in reversed(node.next_functions))
    return tuple(reversed(dict.fromkeys(positions[id(leaf)] for leaf in reached if id(leaf) in positions)))


def in_hook_order(tensors: list[torch.Tensor], order: Sequence[int]) -> list[torch.Tensor]:
    """With a view for each that has hooks. Autograd serves the newest view first, and then its tensor at once."""
    hooked = [at for at in order if tensors[at]._backward_hooks or tensors[at]._post_accumulate_grad_hooks]
    if len(hooked) < 2:
        return tensors
    tensors = list(tensors)
    with torch.enable_grad():
        for position in reversed(hooked):
            tensors[position] = tensors[position].view_as(tensors[position])
    return tensors

"""Gives a tensor object other contents, on any device."""

import torch


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Each keeps its class, its attributes and the weak references to it.

    `torch.utils.swap_tensors` refuses a weight that a recurrent layer refers to weakly, and one from which
    `weight_norm` or pruning has computed another.
    """
    torch._C._swap_tensor_impl(tensor, other)

"""The numbers that autograd gives to the nodes that a thread makes, and to backward passes."""

from typing import Any

import torch


def number_of_next_node() -> int:
    return int(torch.autograd._get_sequence_nr())


def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())


def backward_number() -> int:
    """Of the running pass."""
    return int(torch._C._current_graph_task_id())

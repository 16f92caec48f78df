"""Reads the graph that autograd built during a recording."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opweave.capture.record.custom_operators import CustomCall


class Descent(NamedTuple):
    """Of an output that needs a gradient. Outputs are named by position."""

    output: int
    ancestors: tuple[int, ...]  # The nearest outputs that it was computed from.
    final_after: int  # The last node of the traced graph that makes it or writes to it.


def autograd_nodes(outputs: Sequence[Any]) -> list[Any]:
    """Oldest first, without those of the leaves."""
    found: dict[Any, None] = {}
    waiting = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node.next_functions:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=lambda node: node._sequence_nr())


class History(NamedTuple):
    nodes: dict[Any, None]  # Autograd's, without those of the leaves.
    leaves: list[torch.Tensor]


def history_of(tensors: Sequence[torch.Tensor]) -> History:
    """All that a backward pass from them would reach."""
    nodes = dict.fromkeys(autograd_nodes(tensors))
    ends = dict.fromkeys(earlier for node in nodes for earlier, _ in node.next_functions if earlier not in nodes)
    leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
    leaves += [node.variable for node in ends if hasattr(node, "variable")]
    return History(nodes, list({id(leaf): leaf for leaf in leaves}.values()))


def is_spent(tensor: torch.Tensor) -> bool:
    """Whether a backward pass from it would raise, because something that it needs has been freed or changed."""
    try:
        for node in reversed(autograd_nodes([tensor])):
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    getattr(node, name)
    except RuntimeError:
        return True
    return False


def runs_untraced_python(node: Any) -> bool:
    """PyTorch's own autograd functions depend on nothing but their arguments; Dynamo's template is among them."""
    function = getattr(node, "_forward_cls", None)
    if function is None or function is CustomCall:
        return False
    return not function.__module__.startswith("torch.") or function.__module__.startswith("torch._library")


def ancestors_of(outputs: Sequence[Any], nodes: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    """For each output that has a history, oldest first."""
    edges = {
        (output.grad_fn, output.output_nr): position
        for position, output in enumerate(outputs)
        if isinstance(output, torch.Tensor) and output.grad_fn is not None
    }
    reached: dict[Any, set[int]] = {}
    for node in nodes:
        reached[node] = set()
        for edge in node.next_functions:
            reached[node] |= {edges[edge]} if edge in edges else reached.get(edge[0], set())
    in_order = sorted(edges, key=lambda edge: edge[0]._sequence_nr())
    return {edges[edge]: tuple(sorted(reached.get(edge[0], ()))) for edge in in_order}

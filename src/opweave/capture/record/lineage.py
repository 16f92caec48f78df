"""Reads the graph that autograd built during a recording."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from opweave.capture.record.custom_operators import CustomCall
from opweave.capture.record.recurrent import Recurrence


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


def has_changed_what_it_saved(outputs: Sequence[Any]) -> bool:
    """Of a forward pass. What a checkpoint has dropped is passed over, since reading it would compute it again."""
    try:
        for node in autograd_nodes(outputs):
            kind: Any = type(node)
            for name in _saved_names(kind):
                raw = getattr(node, f"_raw{name}")
                if not any(getattr(item, "unpack_hook", None) for item in (raw if type(raw) is tuple else [raw])):
                    getattr(node, name)
    except RuntimeError:
        return True
    return False


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_") and hasattr(kind, f"_raw{name}")]


def runs_untraced_python(node: Any) -> bool:
    """PyTorch's own autograd functions depend on nothing but their arguments; Dynamo's template is among them."""
    function = getattr(node, "_forward_cls", None)
    if function in (None, CustomCall, Recurrence):
        return False
    return not function.__module__.startswith("torch.") or function.__module__.startswith("torch._library")

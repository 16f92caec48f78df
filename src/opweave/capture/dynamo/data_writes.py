"""Finds the tensors that can change without their versions showing it: through `.data`, or through NumPy."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from opweave.capture.dynamo.substitutes import name_of

_ASSIGNMENTS = frozenset({"assign_data", "set_", "shallow_copy_data_"})
_written = WeakIdKeyDictionary()


def inputs_written_through_data(module: GraphModule) -> list[int]:
    """By position. Call this while Dynamo compiles."""
    inputs = module.graph.find_nodes(op="placeholder")
    return [position for position, node in enumerate(inputs) if any(map(_writes_through_data, node.users))]


def _writes_through_data(node: Node) -> bool:
    if name_of(node) != "_get_data_attr":
        return name_of(node) in _ASSIGNMENTS
    example: Any = node.meta["example_value"]
    is_in_a_list_operator = any(
        name_of(user).startswith("_foreach_") for user in node.users
    )  # Those bump nothing here.
    return is_in_a_list_operator or (not example.is_inference() and example._version > 0)


def note_writes(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        _written[tensor] = None


def may_change_unseen(tensors: list[torch.Tensor]) -> list[int]:
    """By position. Weights that are mapped from a file share NumPy's mark, and are too many to copy."""
    found = [at for at, tensor in enumerate(tensors) if type(tensor) is torch.Tensor and _is_shared(tensor)]
    return [*found, *(at for at, tensor in enumerate(tensors) if tensor in _written)] if _written else found


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.untyped_storage().resizable() and 0 not in tensor.stride()

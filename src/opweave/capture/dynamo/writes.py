"""Which tensors the calls in Dynamo's graph write to. Not every write shows in a version."""

from typing import Any

import torch
from torch.fx import Graph, Node

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.substitutes import name_of


def written_storages(graph: Graph) -> set[int]:
    """Without the optimizers' updates."""
    calls = [node for node in graph.nodes if node.op.startswith("call") and node.target is not effects.step]
    tensors = [tensor for node in graph.nodes if (tensor := tensor_of(node)) is not None]
    changed = [tensor for tensor in tensors if tensor.is_inference() or tensor._version]
    return set(map(storage_of, [*changed, *(tensor for node in calls for tensor in written_unseen(node))]))


def calls_subgraph(node: Node) -> bool:
    return any(operand.op == "get_attr" for operand in node.all_input_nodes)


def written_unseen(node: Node) -> list[torch.Tensor]:
    """What a call may write without changing a version: running statistics, lists of tensors, and parameters."""
    tensors = [tensor for operand in node.all_input_nodes if (tensor := tensor_of(operand)) is not None]
    if node.target is effects.step:
        return tensors
    if node.target is effects.assign_data:
        return tensors[:1]
    if name_of(node).startswith("_foreach_") and name_of(node).endswith("_"):
        return [tensor_of(item) for item in node.args[0]]  # type: ignore[arg-type, union-attr]
    is_frozen = node.target is torch.nn.functional.batch_norm and node.args[5:6] == (False,)
    normalises = any(kind in name_of(node) for kind in ("batch_norm", "instance_norm", "obs_fake_quant"))
    if (normalises and not is_frozen) or calls_subgraph(node):
        return [tensor for tensor in tensors if tensor.dim() <= 1 and not tensor.requires_grad]
    return []


def tensor_of(node: Node) -> Any:
    example = node.meta.get("example_value")
    return example if isinstance(example, torch.Tensor) and example.layout is torch.strided else None


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)

"""Edits Dynamo's graph where it departs from eager, or where eager's own way cannot be recorded."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch._refs
from torch.fx import GraphModule, Node

from opweave.capture.record.checkpoint import CHECKPOINT_OPERATORS, run_checkpointed
from opweave.capture.record.conditions import require_assertion
from opweave.capture.record.custom_operators import call_custom_operator, is_custom_operator


def graphs_in(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def restore_eager_behaviour(module: GraphModule) -> None:
    for part in graphs_in(module):
        for node in part.graph.nodes:
            if name_of(node) in CHECKPOINT_OPERATORS:
                node.target = run_checkpointed
            elif node.target is torch.nn.functional.one_hot:
                node.target = _one_hot
            elif node.target is torch._assert_async and "example_value" not in node.meta:  # Not the user's own call.
                node.target = require_assertion
            elif node.target is operator.pow and isinstance(node.args[0], int | float):
                node.target = _power
            elif node.target is torch._refs.tensor and not node.all_input_nodes:  # It would refuse 1e300 for float32.
                node.target = torch.tensor
            elif is_custom_operator(node.target):
                node.target = _calling(node.target)
        part.recompile()


def _calling(op: Any) -> Callable[..., Any]:
    def custom_operator(*args: Any, **kwargs: Any) -> Any:
        return call_custom_operator(op, *args, **kwargs)

    return custom_operator


def _power(base: float, exponent: Any) -> Any:
    """FX would write `-2 ** x` for a negative base."""
    return base**exponent


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """PyTorch's own reads the labels in Python to check them; scatter checks them too."""
    if num_classes < 0 or input.dtype is not torch.int64:
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)

"""Runs one instruction from Python, for callers that cannot use the executor."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opweave.ir.program import Instruction, Ref


def evaluate(instruction: Instruction, tensor_for: Callable[[Ref], torch.Tensor]) -> dict[Ref, torch.Tensor]:
    """Returns its new buffers, with the recorded strides, which views of them count on."""
    args = [_own_output(arg) for arg in instruction.args_with(tensor_for)]  # type: ignore[arg-type]
    keywords = {name: args.pop() for name in reversed(_keyword_names(instruction.op))}
    tensors = tree_leaves(instruction.op(*args, **keywords))
    results = {}
    for ref, tensor in zip(instruction.results, tensors, strict=False):
        if ref:
            if tensor.shape == ref.sizes and not ref.has_strides(tensor.stride()):
                tensor = tensor.new_empty_strided(ref.sizes, ref.strides).copy_(tensor)
            results[ref] = tensor
    return results


def _own_output(arg: Any) -> Any:
    """An empty tensor may be an `out` that the operator will resize."""
    return arg.clone() if isinstance(arg, torch.Tensor) and not arg.numel() else arg


@cache
def _keyword_names(op: Any) -> tuple[str, ...]:
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    return tuple(argument.name for argument in arguments if argument.kwarg_only)

"""Gives Dynamo the shape of a call's results where running it on fake tensors would do harm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import utils
from torch.utils._pytree import tree_leaves, tree_map_only

from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.dynamo.obstacles import is_python_operator

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_ARGUMENTS_OF_UNPACKED = 9


def _run_node(original: Any, tracer: Any, node: Any, args: Sequence[Any], kwargs: Any, module: Any) -> Any:
    def run(*given: Any) -> Any:
        return original(tracer, node, given, kwargs, module)

    is_unpacked = len(args) == _ARGUMENTS_OF_UNPACKED and type(args[3]) is bool
    if is_unpacked and any(node.target is function for function in _RECURRENT):
        return _from_one_time_step(run, *args)
    if node.op == "call_function" and is_python_operator(node.target) and torch.is_grad_enabled():
        trained = [leaf for leaf in tree_leaves((args, kwargs)) if getattr(leaf, "requires_grad", False)]
        if trained:
            with torch.no_grad():  # Autograd would call its `setup_context` once more than eager does.
                results = run(*args)
            return tree_map_only(torch.Tensor, lambda result: _computed_from(trained, result), results)
    return run(*args)


def _from_one_time_step(run: Any, sequences: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
    """PyTorch's rule loops over the time steps, which is slow and fixes their number."""
    time = 1 if rest[-1] else 0
    length = sequences.shape[time]
    if type(length) is int and length < 2:
        return run(sequences, *rest)  # type: ignore[no-any-return]
    first, *state = run(sequences.narrow(time, 0, 1), *rest)
    outputs = first.transpose(0, time).expand(length, -1, -1).clone(memory_format=torch.contiguous_format)
    return outputs.transpose(0, 1) if time else outputs, *state


def _computed_from(trained: list[torch.Tensor], result: torch.Tensor) -> torch.Tensor:
    is_operand = any(result is tensor for tensor in trained)
    if is_operand or not (result.is_floating_point() or result.is_complex()):
        return result
    return _History.apply([result], *trained)  # type: ignore[no-any-return]


class _History(torch.autograd.Function):
    """Never differentiated. Like most operators it saves its operands, so that a backward pass would use it up."""

    @staticmethod
    def forward(ctx: Any, hidden: list[torch.Tensor], *operands: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*operands)
        ctx.layouts = [(operand.shape, operand.dtype) for operand in operands]
        return hidden[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(gradient.new_empty(shape, dtype=dtype) for shape, dtype in ctx.layouts)


OVERRIDES: tuple[Override, ...] = ((utils, "run_node", _run_node),)

"""Records `nn.LSTM` and `nn.GRU` with one operator for all time steps, so that one program serves any length.

Eager takes a GRU step by step, and its LSTM has a workspace whose size no formula gives. Here the products that the
recurrence does not wait for are ordinary operators, which a plan can move. The audit compares the whole with the user's
own layer, and the self-check each kernel with the recorded operator, which calls only PyTorch's.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from opweave.capture import operators

Tensors = Sequence[torch.Tensor]
ours = torch.ops.opweave
_ARGUMENTS_OF_UNPACKED = 9
_SAVED_PARTS, _HIDDEN_BEFORE = 6, 4  # As in math/kernels.h.


class _Kind(NamedTuple):
    name: str
    eagers: Any
    gates: int


class Recurrence(torch.autograd.Function):
    """One layer in one direction. `gates` are the input's share of their sums, and `states` the hidden and any cell."""

    @staticmethod
    def forward(ctx: Any, kind: _Kind, is_reversed: bool, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        gates, weights, bias, *states = operands
        hidden, cell = (*states, None)[:2]
        *results, saved = getattr(ours, kind.name).default(gates, weights, bias, hidden, cell, is_reversed)
        ctx.kind, ctx.is_reversed = kind, is_reversed
        ctx.save_for_backward(saved, *operands)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved, *operands = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(ctx.kind, ctx.is_reversed, operands, given)
        weights, operator = operands[1], getattr(ours, f"{ctx.kind.name}_backward").default
        of_gates, *rest = operator(*(*given, None)[:3], weights, saved, ctx.is_reversed)
        of_sums, *of_states = rest if len(rest) > len(given) - 1 else (of_gates, *rest)  # A GRU's differ in one gate.
        width, rows = weights.shape[1], of_sums.flatten(0, 1)
        before = saved.flatten(0, 1).narrow(1, _HIDDEN_BEFORE * width, width)
        of_weights = rows.t().mm(before) if ctx.needs_input_grad[3] else None
        return None, None, of_gates, of_weights, rows.sum(0) if ctx.needs_input_grad[4] else None, *of_states


def _differentiable_gradients(kind: _Kind, is_reversed: bool, operands: Tensors, given: Sequence[Any]) -> list[Any]:
    """Through PyTorch's own cell, whose input weights are the identity."""
    operands = [item.view_as(item) if item is not None else None for item in operands]  # The two states may be one.
    gates, weights, bias, *states = operands
    identity = torch.eye(gates.shape[2], dtype=gates.dtype, device=gates.device)
    outputs = []
    for step in gates.unbind(0)[:: -1 if is_reversed else 1]:
        found = kind.eagers(step, states if len(states) > 1 else states[0], identity, weights, None, bias)
        states = list(found) if len(states) > 1 else [found]
        outputs.append(states[0])
    results = [torch.stack(outputs[:: -1 if is_reversed else 1]), *states]
    starts, seeds = zip(*(pair for pair in zip(results, given, strict=True) if pair[1] is not None), strict=True)
    wanted = [at for at, item in enumerate(operands) if item is not None and item.requires_grad]
    gradients = torch.autograd.grad(
        starts, [operands[at] for at in wanted], seeds, create_graph=True, allow_unused=True
    )
    return [dict(zip(wanted, gradients, strict=True)).get(at) for at in range(len(operands))]


def _layers(eagers: Any, kind: _Kind, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `torch.lstm` or `torch.gru`, and gives the same layouts."""
    if kwargs or not _is_plain(kind, args):
        return eagers(*args, **kwargs)
    _register_shapes()
    sequences, first, parameters, has_biases, layers, dropout, trains, is_bidirectional, is_batch_first = args
    firsts = [state.unbind(0) for state in ([first] if torch.is_tensor(first) else first)]
    sequences = sequences.transpose(0, 1) if is_batch_first else sequences
    directions, count, lasts = 2 if is_bidirectional else 1, 4 if has_biases else 2, []
    for layer in range(layers):
        if layer and dropout and trains:
            sequences = torch.dropout(sequences, dropout, True)
        rows, outputs = sequences.flatten(0, 1), []
        for number in range(layer * directions, (layer + 1) * directions):
            input_weights, weights, *biases = parameters[number * count : (number + 1) * count]
            input_bias, bias = biases or (None, None)
            gates = torch.nn.functional.linear(rows, input_weights, input_bias).unflatten(0, sequences.shape[:2])
            states = [state[number] for state in firsts]
            output, *last = Recurrence.apply(kind, number % directions == 1, gates, weights, bias, *states)
            outputs.append(output)
            lasts.append(last)
        sequences = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    return sequences.transpose(0, 1) if is_batch_first else sequences, *map(torch.stack, zip(*lasts, strict=True))


def _is_plain(kind: _Kind, args: Sequence[Any]) -> bool:
    """Not packed, with no projection, and in one precision. Deterministic mode keeps eager's operators."""
    if len(args) != _ARGUMENTS_OF_UNPACKED or type(args[3]) is not bool:
        return False
    sequences, first, parameters, has_biases, layers, _, _, is_bidirectional, _ = args
    tensors = [sequences, *([first] if torch.is_tensor(first) else first), *parameters]
    if sequences.dtype not in (torch.float32, torch.float64) or sequences.dim() != 3:
        return False
    if len(parameters) != layers * (2 if is_bidirectional else 1) * (4 if has_biases else 2):
        return False
    are_alike = all(tensor.is_cpu and tensor.dtype is sequences.dtype and tensor.numel() > 0 for tensor in tensors)
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    is_special = is_transformed or torch.is_autocast_enabled("cpu") or torch.are_deterministic_algorithms_enabled()
    return are_alike and not is_special and parameters[1].shape[0] == kind.gates * parameters[1].shape[1]


def _forward_shapes(states: int, gates: torch.Tensor, weights: torch.Tensor, *_: Any) -> Any:
    (steps, batch), width = gates.shape[:2], weights.shape[1]
    lasts = [gates.new_empty(batch, width) for _ in range(states)]
    return gates.new_empty(steps, batch, width), *lasts, gates.new_empty(steps, batch, _SAVED_PARTS * width)


def _backward_shapes(states: int, *arguments: Any) -> Any:
    weights, saved = arguments[3:5]
    (steps, batch), (sums, width) = saved.shape[:2], weights.shape
    slopes = [saved.new_empty(steps, batch, sums) for _ in range(3 - states)]
    return *slopes, *(saved.new_empty(batch, width) for _ in range(states))


@cache
def _register_shapes() -> None:
    for name, states in (("lstm", 2), ("gru", 1)):
        torch.library.register_fake(f"opweave::{name}", partial(_forward_shapes, states), lib=operators.declare())
        torch.library.register_fake(
            f"opweave::{name}_backward", partial(_backward_shapes, states), lib=operators.declare()
        )


RECURRENT_LAYERS = {
    torch.lstm: partial(_layers, torch.lstm, _Kind("lstm", torch.lstm_cell, 4)),
    torch.gru: partial(_layers, torch.gru, _Kind("gru", torch.gru_cell, 3)),
}

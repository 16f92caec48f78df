"""Updates that a CUDA graph can hold: every number that may change between steps is read from a table on the device.

PyTorch's own capturable optimizers take only the learning rate as a tensor. Here SGD and Adam are written as sums of
tensors times coefficients, which the host works out on each step. Parameters go in buckets, to keep kernels few.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from opweave.capture.optimizers import UpdateKind
from opweave.capture.program import Instruction, Place, Program, Ref

aten = torch.ops.aten
# Named in full, since another overload would read the tensor as a number, on the host, and a graph would keep that.
_times, _scale = aten._foreach_mul.Tensor, aten._foreach_mul_.Tensor

SGD, ADAM = 0, 1  # As `UpdateKind.rule`.
COEFFICIENTS = 10
Tensors = list[torch.Tensor]


class UpdateBucket(NamedTuple):
    kind: UpdateKind
    decays: bool  # Whether weight decay is added to the gradient.
    positions: tuple[int, ...]  # Among the program's inputs.


def adds_decay(rule: int, settings: Sequence[float]) -> bool:
    return settings[1] != 0 and not (rule == ADAM and settings[6])


def coefficients(rule: int, settings: Sequence[float], step: float) -> list[float]:
    """`settings` is a row of `OptimizerView.settings`, and `step` counts this update."""
    lr, decay, maximize, eps, first, second, third = settings
    sign = -1.0 if maximize else 1.0
    if rule == SGD:
        direct, through_velocity = (1.0, first) if third or not first else (0.0, 1.0)
        return [sign, decay, first, 1 - second, -lr * direct, -lr * through_velocity, 0.0, 0.0, 0.0, 0.0]
    kept, step_size = 1 - lr * decay * bool(third), lr / (1 - first**step)
    return [sign, decay, first, 1 - first, second, 1 - second, math.sqrt(1 - second**step), eps, -step_size, kept]


class _Update:
    """It stands where a torch operator would."""

    _opname = "update"

    def __repr__(self) -> str:
        return "opweave.device_update"

    def __call__(
        self, rule: int, decays: bool, row: torch.Tensor, weights: Tensors, given: Tensors, *state: Tensors
    ) -> None:
        sign, decay, old, new, *rest = row.to(weights[0].dtype).unbind()
        gradients = _times(given, sign)
        if decays:
            torch._foreach_add_(gradients, _times(weights, decay))
        if mean := state[0]:
            _blend(mean, old, gradients, new)
        if rule == SGD:
            _scale(gradients, rest[0])
            if mean:
                torch._foreach_add_(gradients, _times(mean, rest[1]))
            torch._foreach_add_(weights, gradients)
            return
        old, new, correction, eps, step_size, kept = rest
        aten._foreach_mul_.List(gradients, gradients)
        _blend(state[1], old, gradients, new)
        if state[2]:
            torch._foreach_maximum_(state[2], state[1])
        scales = torch._foreach_sqrt(state[2] or state[1])
        aten._foreach_div_.Tensor(scales, correction)
        aten._foreach_add_.Tensor(scales, eps)
        _scale(weights, kept)
        torch._foreach_addcdiv_(weights, _times(mean, step_size), scales)


def _blend(averages: Tensors, old: torch.Tensor, values: Sequence[torch.Tensor], new: torch.Tensor) -> None:
    _scale(averages, old)
    torch._foreach_add_(averages, _times(list(values), new))


def append_device_updates(program: Program, buckets: Sequence[UpdateBucket], gradients: dict[int, Ref]) -> None:
    """New inputs: the table of coefficients, then each bucket's state tensors, parameter by parameter."""
    table = program.new_input(torch.float64, (len(buckets), COEFFICIENTS))
    for number, (kind, decays, positions) in enumerate(buckets):
        weights, state = [program.inputs[position] for position in positions], [list[Ref]() for _ in kind.has_state]
        for weight in weights:
            for own, present in zip(state, kind.has_state, strict=True):
                own += [program.new_input(weight.dtype, weight.sizes, weight.strides)] if present else []
        row = Ref(table.buffer, table.dtype, number * COEFFICIENTS, (COEFFICIENTS,), (1,))
        args = (kind.rule, decays, row, weights, [gradients[position] for position in positions], *state)
        written = tuple(ref.buffer for refs in (weights, *state) for ref in refs)
        program.instructions.append(Instruction(_Update(), args, (), written, "update", Place()))

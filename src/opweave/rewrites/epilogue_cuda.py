"""Lowers an epilogue for a CUDA graph: every number that may change between steps is read from a table on the device.

PyTorch's own capturable optimizers take only the learning rate as a tensor. Here SGD and Adam are written as sums of
tensors times coefficients, which the host works out on each step. Parameters go in batches, to keep kernels few.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opweave.capture.optimizers import OptimizerView, Update
from opweave.ir.program import Instruction, Place, Program, Ref
from opweave.rewrites.epilogue import BoundEpilogue, Epilogue, Lowering, UpdateBatch

aten = torch.ops.aten
# Named in full, since another overload would read the tensor as a number, on the host, and a graph would keep that.
_times, _scale = aten._foreach_mul.Tensor, aten._foreach_mul_.Tensor

SGD, ADAM = 0, 1  # As `UpdateKind.rule`.
COEFFICIENTS = 10
_BATCHES_PER_FAMILY = 8
Tensors = list[torch.Tensor]


def adds_decay(rule: int, settings: Sequence[float]) -> bool:
    return settings[1] != 0 and not (rule == ADAM and settings[6])


def coefficients(rule: int, settings: Sequence[float], step: float) -> list[float]:
    """`settings` is a row of `OptimizerView.settings`, and `step` counts this update."""
    lr, decay, maximize, eps, first, second, third = settings
    sign = -1.0 if maximize else 1.0
    if rule == SGD:
        direct, through_velocity = (1.0, first) if third or not first else (0.0, 1.0)
        return [sign, decay, first, 1 - second, -lr * direct, -lr * through_velocity, 0.0, 0.0, 0.0, 0.0]
    kept = 1 - lr * decay if third else 1.0
    step_size = lr / (1 - first**step)
    return [sign, decay, first, 1 - first, second, 1 - second, math.sqrt(1 - second**step), eps, -step_size, kept]


class _Update:
    """It stands where a torch operator would."""

    namespace, _opname = "opweave", "update"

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


class CudaLowering(Lowering):
    def bind(self, targets: Sequence[torch.Tensor], view: OptimizerView, max_norm: float | None) -> BoundEpilogue:
        clipping, parameters = self._clipping_and_parameters(targets, view, max_norm)
        settings = view.settings.tolist()
        batches, rows, state, steps = [], [], [], []
        for updates in _in_batches(parameters, view):
            kind, (step, *_) = next(iter(updates.values()))
            own_settings = settings[kind.group]
            batches.append(UpdateBatch(kind, tuple(updates), adds_decay(kind.rule, own_settings)))
            rows.append(coefficients(kind.rule, own_settings, 1 if step is None else step.item() + 1))
            state += [tensor for update in updates.values() for tensor in update.state[1:] if tensor is not None]
            steps += [count for update in updates.values() if (count := update.state[0]) is not None]
        if not batches:
            return BoundEpilogue(clipping)
        device = next(iter(parameters.values())).device
        table = torch.tensor(rows, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
        return BoundEpilogue(replace(clipping, batches=tuple(batches), table_rows=len(rows)), [table, *state], steps)

    def _append_updates(self, program: Program, epilogue: Epilogue, gradients: dict[int, Ref]) -> None:
        table = program.new_input(torch.float64, (epilogue.table_rows, COEFFICIENTS))
        for number, (kind, positions, decays) in enumerate(epilogue.batches):
            weights = [program.inputs[position] for position in positions]
            state: list[list[Ref]] = [[] for _ in kind.has_state]
            for weight in weights:
                for own, present in zip(state, kind.has_state, strict=True):
                    if present:
                        own.append(program.new_input(weight.dtype, weight.sizes, weight.strides))
            row = Ref(table.buffer, table.dtype, number * COEFFICIENTS, (COEFFICIENTS,), (1,))
            args = (kind.rule, decays, row, weights, [gradients[position] for position in positions], *state)
            written = tuple(ref.buffer for refs in (weights, *state) for ref in refs)
            program.instructions.append(Instruction(_Update(), args, (), written, "update", Place()))


def _in_batches(parameters: dict[int, torch.Tensor], view: OptimizerView) -> list[dict[int, Update]]:
    """The updates that this lowering can make, by position. Those in a batch share their coefficients."""
    families: dict[object, list[tuple[int, Update]]] = {}
    for position, parameter in parameters.items():
        update = view.update_of(parameter)
        if update is None or update.kind.rule not in (SGD, ADAM):
            continue
        step, *state = update.state
        is_alike = all(own is None or own.stride() == parameter.stride() for own in state)
        if is_alike and (step is None or step.is_cpu):  # Reading a count from the device would wait for it.
            family = (update.kind, parameter.dtype, None if step is None else step.item())
            families.setdefault(family, []).append((position, update))
    batches = []
    for members in families.values():
        size = math.ceil(len(members) / _BATCHES_PER_FAMILY)
        batches += [dict(members[first : first + size]) for first in range(0, len(members), size)]
    return batches

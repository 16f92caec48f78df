"""Lowers a program's updates for a CUDA graph: every number that may change is read from a table on the device.

PyTorch's own capturable optimizers take only the learning rate as a tensor. Here SGD and Adam are written as sums of
tensors times coefficients, which the host works out on each step. Parameters go in batches, to keep kernels few.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from opweave.ir.program import Instruction, Place, Program, Ref
from opweave.runtime.errors import UnschedulableError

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


class UpdateBatch(NamedTuple):
    """Updates that share their coefficients, and so are one operator."""

    updates: tuple[int, ...]  # By number among the program's updates.
    decays: bool  # Whether weight decay is added to the gradient.


class DeviceUpdates:
    """Step counts and settings stay on the host, so the lowered program has other inputs. It keeps their order."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._updates = [item for item in program.instructions if _is_update(item)]
        self._positions = {ref.buffer: position for position, ref in enumerate(program.inputs)}
        self._steps = [self._positions[item.args[2].buffer] for item in self._updates if item.args[2]]
        on_host = {*self._steps, *(self._positions[item.args[6].buffer] for item in self._updates)}
        self._on_device = [position for position in range(len(program.inputs)) if position not in on_host]
        if any(item.args[7] not in (SGD, ADAM) for item in self._updates):
            raise UnschedulableError("only SGD, Adam and AdamW have an update for a CUDA graph")
        if self._updates and not self._come_last():
            raise UnschedulableError("on a GPU, the updates must come last and leave their gradients in .grad")

    def _come_last(self) -> bool:
        instructions, outputs = self.program.instructions, {ref.buffer for ref in self.program.outputs}
        first = next(number for number, item in enumerate(instructions) if _is_update(item))
        later = [item for item in instructions[first:] if not _is_update(item)]
        written = [buffer for item in self._updates for buffer in item.writes]
        gradients = {item.args[1].buffer for item in self._updates}
        read_later = {ref.buffer for item in later for ref in item.operands()}
        are_left_alone = read_later.isdisjoint(written) and all(gradients.isdisjoint(item.writes) for item in later)
        return are_left_alone and len(set(written)) == len(written) and gradients <= outputs

    def parameters_in(self, batch: UpdateBatch) -> list[int]:
        return [self._positions[self._updates[number].args[0].buffer] for number in batch.updates]

    def steps_among(self, inputs: Sequence[torch.Tensor]) -> Tensors:
        return [inputs[position] for position in self._steps]

    def batches_for(self, inputs: Sequence[torch.Tensor]) -> tuple[UpdateBatch, ...]:
        if not all(step.is_cpu for step in self.steps_among(inputs)):
            raise UnschedulableError("reading the optimizer's step counts from the GPU would wait for it")
        families: dict[object, list[int]] = {}
        for number, item in enumerate(self._updates):
            parameter, _, _, *state, settings, _ = item.args
            family = settings, parameter.dtype, tuple(map(bool, state)), self._count_of(item, inputs)
            families.setdefault(family, []).append(number)
        batches = []
        for members in families.values():
            size, item = math.ceil(len(members) / _BATCHES_PER_FAMILY), self._updates[members[0]]
            decays = adds_decay(item.args[7], self._settings_of(item, inputs))
            batches += [UpdateBatch(tuple(members[at : at + size]), decays) for at in range(0, len(members), size)]
        return tuple(batches)

    def lowered(self, batches: Sequence[UpdateBatch]) -> Program:
        program = replace(
            self.program,
            instructions=[item for item in self.program.instructions if not _is_update(item)],
            inputs=[self.program.inputs[position] for position in self._on_device],
        )
        if not batches:
            return program
        table = program.new_input(torch.float64, (len(batches), COEFFICIENTS))
        for number, batch in enumerate(batches):
            members = [self._updates[update].args for update in batch.updates]
            weights, gradients, _, *state = ([args[place] for args in members if args[place]] for place in range(6))
            row = Ref(table.buffer, table.dtype, number * COEFFICIENTS, (COEFFICIENTS,), (1,))
            args = (members[0][7], batch.decays, row, weights, gradients, *state)
            written = tuple(ref.buffer for refs in (weights, *state) for ref in refs)
            program.instructions.append(Instruction(_Update(), args, (), written, "update", Place()))
        return program

    def lowered_inputs(self, batches: Sequence[UpdateBatch], inputs: Sequence[torch.Tensor]) -> Tensors:
        lowered = [inputs[position] for position in self._on_device]
        if not batches:
            return lowered
        firsts = [self._updates[batch.updates[0]] for batch in batches]
        rows = [
            coefficients(item.args[7], self._settings_of(item, inputs), self._count_of(item, inputs) + 1)
            for item in firsts
        ]
        device = inputs[self.parameters_in(batches[0])[0]].device
        return [*lowered, torch.tensor(rows, dtype=torch.float64, device="cpu").to(device, non_blocking=True)]

    def _count_of(self, update: Instruction, inputs: Sequence[torch.Tensor]) -> float:
        step = update.args[2]
        return inputs[self._positions[step.buffer]].item() if step else 0

    def _settings_of(self, update: Instruction, inputs: Sequence[torch.Tensor]) -> list[float]:
        row = update.args[6]
        return inputs[self._positions[row.buffer]][row.offset // row.numel].tolist()


def _is_update(instruction: Instruction) -> bool:
    return instruction.op is torch.ops.opweave.update.default

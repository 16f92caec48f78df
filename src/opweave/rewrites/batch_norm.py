"""Join batch normalisation with the residual sum and the activation that follow it, forward and backward.

    x --> batch_norm --> (+ residual) --> (relu, relu6, hardtanh or leaky_relu)

Without a residual, the activation's gradient joins too. Only for training, in float32, with adjacent channels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major
from opweave.ir.sizes import Size
from opweave.rewrites.kernels import has_adjacent_channels, is_float32
from opweave.rewrites.uses import Uses, with_replaced

aten, ours = torch.ops.aten, torch.ops.opweave


class _Activation(NamedTuple):
    """As in kernels.h."""

    low: float | None = None
    high: float | None = None
    slope: float = 0.0

    def arguments(self) -> tuple[float, ...]:
        return tuple(math.nan if value is None else float(value) for value in self)


def _activation_of(instruction: Instruction) -> _Activation | None:
    """Also of an activation's gradient."""
    kind, numbers = instruction.type.rstrip("_"), [arg for arg in instruction.args if type(arg) in (int, float)]
    if any(type(arg) is Size for arg in instruction.args):
        return None
    if kind == "relu" or (kind == "threshold_backward" and numbers == [0]):
        return _Activation(0)
    if kind in ("hardtanh", "hardtanh_backward") and len(numbers) == 2 and numbers[0] < numbers[1]:
        return _Activation(*numbers)
    if kind in ("leaky_relu", "leaky_relu_backward") and len(numbers) == 1 and numbers[0] > 0:
        return _Activation(0, None, numbers[0])
    return None


def with_gradients_from_results(program: Program) -> Program:
    """These activations' gradients follow as well from their results, so their inputs need not be kept or copied."""
    uses, items = Uses(program), program.instructions
    replacements: dict[int, list[Instruction]] = {}
    for number, item in enumerate(items):
        activation = _activation_of(item)
        if not activation or item.type not in ("hardtanh", "hardtanh_", "leaky_relu") or not is_float32(item):
            continue
        kept, after = item.args[0], item.target
        if after.buffer in uses.returned | uses.given or not uses.is_final(after.buffer, number):
            continue
        if item.writes:  # Autograd has just made a copy.
            if not number or items[number - 1].op is not aten.clone.default or items[number - 1].args[0] != kept:
                continue
            kept = items[number - 1].results[0]
        readers = [
            reader
            for reader in uses.users_after(kept.buffer, number)
            if items[reader].type.endswith("_backward")
            and (_activation_of(items[reader]), items[reader].args[1]) == (activation, kept)
            and uses.is_final(kept.buffer, number)
        ]
        for reader in readers:
            replacements[reader] = [
                replace(items[reader], args=(items[reader].args[0], after, *items[reader].args[2:]))
            ]
        if item.writes and readers == uses.users[kept.buffer] and kept.buffer not in uses.returned:
            replacements[number - 1] = []
    return with_replaced(program, replacements)


def fuse_batch_norms(program: Program) -> Program:
    if not any(map(_suits, program.instructions)):
        return program
    fusion = _Fusion(with_gradients_from_results(program).copy())
    for number, instruction in enumerate(fusion.items):
        if _suits(instruction):
            fusion.fuse(number)
    return with_replaced(fusion.program, fusion.replacements)


def _suits(item: Instruction) -> bool:
    if item.op is not aten.native_batch_norm.default or not item.args[5] or not is_float32(item):
        return False
    image = item.args[0]
    dense = all(ref is None or ref.has_strides(row_major(ref.sizes)) for ref in item.args[3:5])
    return dense and len(image.sizes) in (2, 4) and has_adjacent_channels(image) and image.numel > image.sizes[1]


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.program, self.items, self.uses = program, program.instructions, Uses(program)
        self.replacements: dict[int, list[Instruction]] = {}

    def fuse(self, first: int) -> None:
        norm, members = self.items[first], [first]
        value, mean, inverse_deviation = norm.results
        assert value and mean and inverse_deviation
        residual, activation = None, _Activation()
        if (number := self._next_for(members, value)) and (residual := self._residual(self.items[number], value)):
            members.append(number)
            value = self.items[number].target
        if (number := self._next_for(members, value)) and self.items[number].args[0] == value:
            item = self.items[number]
            if not item.type.endswith("_backward") and (found := _activation_of(item)):
                members.append(number)
                value, activation = item.target, found
        affine = self.program.new_buffer(torch.float32, (2, *mean.sizes))
        self.replacements |= {member: [] for member in members}
        self.replacements[members[-1]] = [
            replace(
                norm,
                op=ours.batch_norm.default,
                args=(*norm.args[:5], residual, *norm.args[6:], *activation.arguments()),
                results=(value, mean, inverse_deviation, affine),
                label="+".join(self.items[member].type for member in members),
            )
        ]
        for number in self.uses.users[mean.buffer]:
            item = self.items[number]
            if (
                item.op is aten.native_batch_norm_backward.default
                and item.args[1:3] == norm.args[:2]
                and is_float32(item)
            ):
                self._fuse_backward(number, affine, None if residual else (value, activation, members[-1]))

    def _next_for(self, members: list[int], value: Ref) -> int | None:
        """The one instruction that reads the value as it is now, if the members can wait for it."""
        users = self.uses.users_after(value.buffer, members[-1])
        if not users or users[0] in self.replacements:
            return None
        number, item = users[0], self.items[users[0]]
        consumes = item.writes == (value.buffer,) or (
            not item.writes and len(users) == 1 and value.buffer not in self.uses.returned
        )
        first = self.items[members[0]]
        alike = (
            (item.phase, item.place.unit) == (first.phase, first.place.unit)
            and item.op.namespace == "aten"
            and is_float32(item)
        )
        waits = all(self.uses.can_wait(member, number, members) for member in members)
        return number if consumes and alike and waits else None

    def _residual(self, item: Instruction, value: Ref) -> Ref | None:
        if item.op not in (aten.add.Tensor, aten.add_.Tensor) or item.args[2] != 1 or value not in item.args[:2]:
            return None
        other = item.args[item.args[0] == value]
        fits = type(other) is Ref and other.sizes == value.sizes and other.buffer != value.buffer
        return other if fits and has_adjacent_channels(other) else None

    def _fuse_backward(self, number: int, affine: Ref, activated: tuple[Ref, _Activation, int] | None) -> None:
        item = self.items[number]
        gradient, activation, label = item.args[0], _Activation(), item.type
        maker = self.uses.maker.get(gradient.buffer)
        if activated and maker is not None and self.uses.only_feeds(gradient.buffer, number):
            (value, wanted, made_at), before = activated, self.items[maker]
            if (
                before.type.endswith("_backward")
                and before.place.unit == item.place.unit
                and (_activation_of(before), before.args[1], before.results) == (wanted, value, (gradient,))
                and type(before.args[0]) is Ref
                and before.args[0].sizes == gradient.sizes
                and is_float32(before)
                and self.uses.is_final(value.buffer, made_at)
                and self.uses.can_wait(maker, number)
            ):
                gradient, activation, label = before.args[0], wanted, f"{before.type}+{label}"
                self.replacements[maker] = []
        args = (gradient, item.args[1], *item.args[5:7], affine, *activation.arguments(), item.results[0] is not None)
        self.replacements[number] = [replace(item, op=ours.batch_norm_backward.default, args=args, label=label)]

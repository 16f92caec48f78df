"""Write a batch norm with fixed statistics as `x * scale + shift`, which joins the element-wise chain after it."""

from typing import Any

import torch

from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.kernels import is_float32
from opweave.rewrites.uses import Uses, with_replaced

aten = torch.ops.aten


def unfold_frozen_batch_norms(program: Program) -> Program:
    frozen = [number for number, item in enumerate(program.instructions) if _is_frozen(item)]
    if not frozen:
        return program
    changed, uses = program.copy(), Uses(program)
    replacements = {}
    for number in frozen:
        norm = program.instructions[number]
        if not any(uses.users[saved.buffer] for saved in norm.results[1:] if saved):  # A backward pass reads them.
            replacements[number] = _unfolded(norm, changed)
    return with_replaced(changed, replacements) if replacements else program


def _is_frozen(item: Instruction) -> bool:
    if item.op is not aten.native_batch_norm.default or item.args[5]:
        return False
    is_complete = all(type(arg) is Ref for arg in item.args[:5])
    return is_complete and is_float32(Instruction(item.op, item.args, item.results[:1]))  # The others are empty.


def _unfolded(norm: Instruction, program: Program) -> list[Instruction]:
    x, weight, bias, mean, variance, *_, eps = norm.args
    instructions: list[Instruction] = []

    def compute(op: Any, *args: Any, result: Ref | None = None) -> Ref:
        result = result or program.new_buffer(torch.float32, mean.sizes)
        instructions.append(Instruction(op, args, (result,), (), norm.phase, norm.place))
        return result

    def by_channel(ref: Ref) -> Ref:
        ones = (1,) * (len(x.sizes) - 2)
        return ref._replace(sizes=(*ref.sizes, *ones), strides=(1, *ones))

    scale = compute(aten.mul.Tensor, compute(aten.rsqrt.default, compute(aten.add.Tensor, variance, eps, 1)), weight)
    shift = compute(aten.sub.Tensor, bias, compute(aten.mul.Tensor, mean, scale), 1)
    output = norm.target
    scaled = program.new_buffer(torch.float32, output.sizes, output.strides)
    compute(aten.mul.Tensor, x, by_channel(scale), result=scaled)
    compute(aten.add.Tensor, scaled, by_channel(shift), 1, result=output)
    return instructions

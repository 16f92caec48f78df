"""Append clipping and one update per parameter to a program that computes gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.optimizers import SETTINGS_PER_GROUP, UpdateKind
from opweave.capture.program import Instruction, Place, Program, Ref

aten = torch.ops.aten


def append_clipping(program: Program, gradients: Sequence[Ref], max_norm: float) -> None:
    """The arithmetic of `clip_grad_norm_`. The norm becomes the last output."""
    dtype, place = gradients[0].dtype, Place(source="clip_grad_norm")

    def compute(op: Any, *args: Any, sizes: tuple[int, ...] = ()) -> Ref:
        result = program.new_buffer(dtype, sizes)
        program.instructions.append(Instruction(op, args, (result,), (), "weight_grad", place))
        return result

    norms = [compute(aten.linalg_vector_norm.default, gradient, 2.0, None, False, None) for gradient in gradients]
    stacked = compute(aten.stack.default, norms, 0, sizes=(len(norms),))
    total = compute(aten.linalg_vector_norm.default, stacked, 2.0, None, False, None)
    inverse = compute(aten.reciprocal.default, compute(aten.add.Tensor, total, 1e-6, 1))
    factor = compute(aten.clamp.default, compute(aten.mul.Tensor, inverse, max_norm), None, 1.0)
    for gradient in gradients:
        scale = Instruction(aten.mul_.Tensor, (gradient, factor), (None,), (gradient.buffer,), "weight_grad", place)
        program.instructions.append(scale)
    program.outputs.append(total)


def append_updates(program: Program, updates: Sequence[tuple[Ref, Ref, UpdateKind]], groups: int) -> None:
    """For each (parameter, gradient, kind). New inputs: the settings table, then each update's state tensors."""
    table = program.new_input(torch.float64, (groups, SETTINGS_PER_GROUP))
    for parameter, gradient, kind in updates:
        step = program.new_input(kind.step_dtype, ()) if kind.step_dtype else None
        state = [
            program.new_input(parameter.dtype, parameter.sizes, gradient.strides) if present else None
            for present in kind.has_state
        ]
        settings = Ref(table.buffer, table.dtype, kind.group * SETTINGS_PER_GROUP, (SETTINGS_PER_GROUP,), (1,))
        written = tuple(ref.buffer for ref in (parameter, step, *state) if ref)
        place = Place(program.parameter_names.get(parameter.buffer, "").rpartition(".")[0])
        args = (parameter, gradient, step, *state, settings, kind.rule)
        program.instructions.append(Instruction(torch.ops.opweave.update.default, args, (), written, "update", place))

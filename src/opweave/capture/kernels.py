"""Equivalent implementations of an operator. Profiling times each and keeps the fastest."""

from typing import Any

import torch

from opweave.capture.program import Instruction, Ref

aten = torch.ops.aten


def kernels_for(instruction: Instruction, onednn: bool) -> list[Any]:
    """Eager's own comes first. All take the same arguments."""
    op, args = instruction.op, instruction.args
    if onednn and op in (aten.mm.default, aten.bmm.default) and _suit_onednn(args):
        return [op, torch.ops.opweave.onednn_matmul.default]
    if onednn and op is aten.addmm.default and _suit_onednn(args[1:3]) and args[3] == args[4] == 1:
        return [op, torch.ops.opweave.onednn_addmm.default]
    return [op]


def _suit_onednn(matrices: tuple[Any, ...]) -> bool:
    return all(type(ref) is Ref and ref.dtype is torch.float32 and min(ref.sizes) > 1 for ref in matrices)

"""Equivalent implementations of an operator. Profiling times each and keeps the fastest."""

from typing import Any

import torch

from opweave.capture.program import Instruction, Ref

aten = torch.ops.aten
_MOST_PATCH_ELEMENTS = 2**21  # The patch matrix is scratch memory that no plan counts.


def kernels_for(instruction: Instruction, onednn: bool) -> list[Any]:
    """Eager's own comes first. All take the same arguments."""
    op, args = instruction.op, instruction.args
    if onednn and op in (aten.mm.default, aten.bmm.default) and _suit_onednn(args):
        return [op, torch.ops.opweave.onednn_matmul.default]
    if onednn and op is aten.addmm.default and _suit_onednn(args[1:3]) and args[3] == args[4] == 1:
        return [op, torch.ops.opweave.onednn_addmm.default]
    if onednn and op is aten.convolution.default and _suits_product(instruction.results[0], args[0], args[1], args[5:]):
        return [op, torch.ops.opweave.product_convolution.default]
    if onednn and op is aten.convolution_backward.default and _suits_product(args[0], args[1], args[2], args[6:]):
        return [op, torch.ops.opweave.product_convolution_backward.default]
    return [op]


def _suits_product(output: Any, image: Any, weight: Any, options: tuple[Any, ...]) -> bool:
    dilation, transposed, _, groups = options[:4]
    if transposed or groups != 1 or set(dilation) != {1} or len(image.sizes) != 4:
        return False
    rows, columns = output.numel // max(weight.sizes[0], 1), weight.numel // max(weight.sizes[0], 1)
    small = rows * columns <= max(_MOST_PATCH_ELEMENTS, image.numel)
    return small and image.dtype is torch.float32 and image.strides[1] == 1 and min(rows, columns, weight.sizes[0]) > 1


def _suit_onednn(matrices: tuple[Any, ...]) -> bool:
    return all(type(ref) is Ref and ref.dtype is torch.float32 and min(ref.sizes) > 1 for ref in matrices)

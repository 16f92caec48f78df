"""Equivalent implementations of an operator. Profiling times each and keeps the fastest."""

from functools import cache
from typing import Any

import torch

from opweave.ir.program import Instruction, Ref, row_major
from opweave.machine.cores import processor
from opweave.machine.reproducibility import is_reproducible

aten, ours = torch.ops.aten, torch.ops.opweave
_ATTENTIONS = {  # Ours, and the position of the queries.
    aten._scaled_dot_product_flash_attention_for_cpu.default: ("attention", 0),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: ("attention_backward", 1),
}
_RECURRENCES = {name: f"fused_{name}" for name in ("lstm", "lstm_backward", "gru", "gru_backward")}
LEAST_SIDE_FOR_ONEDNN = 128  # Smaller products gain too little to pay for generating its code.
_IN_ANY_PRECISION = {"matmul", "addmm", "convolution", "convolution_backward"}
_BEYOND_FLOAT32: dict[torch.dtype | None, set[str]] = {
    torch.float64: {
        *_IN_ANY_PRECISION,
        "addmm_",
        "avg_pool2d",
        "avg_pool2d_backward",
        "bernoulli_",
        *_RECURRENCES.values(),
    },
    torch.bfloat16: {*_IN_ANY_PRECISION, "attention", "attention_backward"},
}


def kernels_for(instruction: Instruction) -> list[Any]:
    """The instruction's own comes first. All take the same arguments."""
    precision, names = _precision_of(instruction), []
    if precision is torch.float32:
        names = _alternatives(instruction)
    elif served := _BEYOND_FLOAT32.get(precision):
        names = [name for name in _alternatives(instruction) if name in served]
    return [instruction.op, *(getattr(ours, name).default for name in names)]


def is_float32(instruction: Instruction) -> bool:
    """Most of our kernels take no other tensors, and none takes empty ones."""
    return _types_in(instruction) <= {torch.float32}


def _types_in(instruction: Instruction) -> set[torch.dtype | None]:
    """None stands for a tensor that no kernel of ours takes."""
    refs = (*instruction.operands(), *filter(None, instruction.results))
    has_constant = any(isinstance(arg, torch.Tensor) and arg.dim() for arg in instruction.args)
    return {None} if has_constant else {None if 0 in ref.sizes else ref.dtype for ref in refs}


def _precision_of(instruction: Instruction) -> torch.dtype | None:
    """None if it mixes types. PyTorch's kernels use any bfloat16 instructions, so ours need a race to displace them."""
    types = _types_in(instruction)
    if instruction.op in _ATTENTIONS and types == {torch.bfloat16, torch.float32}:  # Its log sums are float32.
        types = {torch.bfloat16}
    if len(types) != 1 or (torch.bfloat16 in types and has_bfloat16_instructions() and is_reproducible()):
        return None
    return types.pop()


def has_bfloat16_instructions() -> bool:
    return "bf16" in processor()[1]


def has_adjacent_channels(image: Any) -> bool:
    return type(image) is Ref and (image.strides[1] == 1 or image.sizes[1] == 1)


def adds_a_row(addmm: Instruction) -> bool:
    bias, _, right, beta, alpha = addmm.args
    return beta == alpha == 1 and type(bias) is Ref and bias.sizes in (right.sizes[1:], (1, *right.sizes[1:]))


def _alternatives(instruction: Instruction) -> list[str]:
    op, args = instruction.op, instruction.args
    if op in (aten.mm.default, aten.bmm.default):
        return ["matmul", *["onednn_matmul"] * _suit_onednn(args)]
    if op is aten.addmm.default and adds_a_row(instruction):
        return ["addmm", *["onednn_addmm"] * _suit_onednn(args[1:3])]
    if op is aten.addmm_.default:
        return ["addmm_"] * (args[3:] == (1, 1) and args[0].strides[1] == 1)
    if op in (aten.convolution.default, aten.convolution_backward.default):
        return _convolutions_for(instruction)
    if op in _ATTENTIONS:
        name, first = _ATTENTIONS[op]
        return [name] * (args[-4] == 0 and suit_attention(*args[first : first + 3]))
    if op.namespace == "opweave" and op._opname in _RECURRENCES:
        return [_RECURRENCES[op._opname]]
    if op is aten.clone.default and type(args[0]) is Ref and args[1] is torch.contiguous_format:
        return ["transposing_clone"] * (len(args[0].sizes) == 3 and args[0].strides[1] == 1)
    if op is aten.sum.dim_IntList and _sums_columns(*args[:2]):
        return ["column_sum"]
    if op in (aten.avg_pool2d.default, aten.avg_pool2d_backward.default):
        image, _, _, padding, ceil_mode, counts_padding, divisor = args[-7:]
        one_divisor = not ceil_mode and divisor is None and (counts_padding or not any(padding))
        return [instruction.type] * (one_divisor and _is_image(image))
    if op is aten.bernoulli_.float and args[0].has_strides(row_major(args[0].sizes)) and _draws_alike():
        return ["bernoulli_"]
    return []


def _convolutions_for(instruction: Instruction) -> list[str]:
    kind = instruction.type
    image, weight, _, stride, padding, _, transposed, _, groups = instruction.args[kind != "convolution" :][:9]
    if not _is_image(image):
        return []
    if {*weight.sizes[2:], *stride, groups} == {1} and not any(padding) and not transposed:
        return [kind, f"blas_{kind}"]
    return [kind]


def suit_attention(*heads: Any) -> bool:
    """Of queries, keys and values."""
    if not all(type(ref) is Ref and len(ref.sizes) == 4 for ref in heads):
        return False
    query, key, value = (ref.sizes for ref in heads)
    return bool(query[0] == key[0] and key[:3] == value[:3] and query[1] % key[1] == 0)


def _sums_columns(source: Any, dims: list[int] | None) -> bool:
    if type(source) is not Ref or not source.sizes or not source.is_dense or not dims:
        return False
    summed = {dim % len(source.sizes) for dim in dims}
    kept = [source.strides[dim] for dim, size in enumerate(source.sizes) if dim not in summed and size != 1]
    return kept == [1]


def _is_image(ref: Any) -> bool:
    return type(ref) is Ref and len(ref.sizes) == 4 and has_adjacent_channels(ref)


def _suit_onednn(matrices: tuple[Any, ...]) -> bool:
    enabled = has_onednn() and torch.backends.mkldnn.enabled
    sizes = [size for ref in matrices for size in ref.sizes]
    are_fixed = len(sizes) == 4 and all(type(size) is int for size in sizes)  # It generates code for each shape.
    return bool(enabled) and are_fixed and min(sizes) >= LEAST_SIDE_FOR_ONEDNN


@cache
def has_onednn() -> bool:
    """Not every build of PyTorch exports its `brgemm`, so only a call can tell."""
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        return torch.backends.mkldnn.is_available() and torch.equal(ours.onednn_matmul(ones, ones), ones * 2)
    except RuntimeError:
        return False


@cache
def _draws_alike() -> bool:
    """Some builds of PyTorch draw their masks through MKL instead."""
    theirs, own = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for count, probability in ((7, 0.5), (1000, 0.9), (70_001, 0.25)):
        expected, actual = torch.empty(2, count, dtype=torch.float32, device="cpu")
        expected.bernoulli_(probability, generator=theirs)
        ours.bernoulli_(actual, probability, own)
        if not torch.equal(expected, actual) or not torch.equal(theirs.get_state(), own.get_state()):
            return False
    return True

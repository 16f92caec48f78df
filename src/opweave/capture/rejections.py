"""Which operators may reject a batch for its values, and what must keep its place beside them.

When one raises, eager has made the writes and the draws that come before it, and none that come after it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from opweave.ir.loops import LoopArguments
from opweave.ir.program import Instruction, Program, Ref

# The names fit both PyTorch's functions and the operators that they call.
_CHECKS_INTEGERS = re.compile(
    r"embedding(_bag|_renorm)?|nll_loss(2d|_nd)?|(linear_)?cross_entropy(_loss)?|multi(label)?_margin_loss|ctc_loss"
    r"|gather|scatter(_add|_reduce)?|index(_select|_add|_copy|_fill|_reduce|_put|_put_impl)?|[gs]etitem|one_hot"
    r"|take(_along_dim)?|put|max_unpool\dd|repeat_interleave|segment_reduce|sum_over_edges|fake_quantize_per_\w+"
)
_DIVIDES = re.compile(r"div(ide)?|floor_divide|i?floordiv|remainder|[fi]?mod")
_CHECKS_VALUES = re.compile(
    r"require(_assertion)?|assert_async|custom|binary_cross_entropy|multinomial|poisson|histc|masked_scatter"
    r"|(nan)?quantile|linalg_(?!(vector_|matrix_)?norm|cross|vecdot|multi_dot|matmul|diagonal)\w+"
    r"|cholesky(_inverse)?|p?inverse|svd"
)
_CHECKS_TENSOR_PARAMETER = re.compile(r"bernoulli|normal")
_SUFFIX = re.compile(r"_forward(_only)?$|_backward$|_cachemask\w*$")


def checks_values(name: str, operand_types: Sequence[torch.dtype]) -> bool:
    """For one of PyTorch's functions or operators, with the types of the tensors that it is given."""
    stem = _stem_of(name)
    integers = [dtype for dtype in operand_types if not (dtype.is_floating_point or dtype.is_complex)]
    if _CHECKS_INTEGERS.fullmatch(stem):
        indices = operand_types[1:] if stem in ("getitem", "setitem") else operand_types
        return any(dtype in integers and dtype is not torch.bool for dtype in indices)
    if _DIVIDES.fullmatch(stem):
        return len(integers) == len(operand_types) > 1
    if _CHECKS_TENSOR_PARAMETER.fullmatch(stem):
        filled = 1 if name.endswith("_") else 0
        return len(operand_types) > filled
    return _CHECKS_VALUES.fullmatch(stem) is not None


@cache
def _stem_of(name: str) -> str:
    return _SUFFIX.sub("", name.strip("_"))


def rejecting(program: Program) -> Iterator[int]:
    """The positions of the instructions that may. A backward pass has only indices that the forward pass accepted."""
    accepted: set[int] = set()
    for number, instruction in enumerate(program.instructions):
        if instruction.phase == "forward":
            accepted.update(ref.buffer for ref in (*instruction.operands(), *instruction.results) if ref)
        if may_reject(instruction):
            indices = {ref.buffer for ref in _indices_of(instruction)}
            if instruction.phase == "forward" or not indices or not indices <= accepted or instruction.ordered:
                yield number


def may_reject(instruction: Instruction) -> bool:
    op: Any = instruction.op
    if op.namespace not in ("aten", "opweave"):
        return True
    if op is torch.ops.opweave.loop.default:
        return bool(LoopArguments(*instruction.args).error)
    return checks_values(op._opname, [ref.dtype for ref in instruction.operands()])


def _indices_of(instruction: Instruction) -> list[Ref]:
    return [ref for ref in instruction.operands() if ref.dtype in (torch.int64, torch.int32)]


def leaves_a_trace(instruction: Instruction, given: set[int]) -> bool:
    """Whether the caller could tell, after an error, that it has run. `given` are the buffers of the inputs."""
    is_check = instruction.op is torch.ops.opweave.require.default
    return (instruction.ordered and not is_check) or not given.isdisjoint(instruction.writes)


def may_be_delayed(instructions: Sequence[Instruction], given: set[int], number: int, until: int) -> bool:
    """For rewrites: whether a rejected batch leaves the same behind if an instruction runs at a later position."""
    instruction = instructions[number]
    if leaves_a_trace(instruction, given):
        return not any(map(may_reject, instructions[number + 1 : until]))
    if instruction.phase != "forward" or not may_reject(instruction):
        return True
    unchecked = {ref[:3] for ref in _indices_of(instruction)}
    for position, other in enumerate(instructions[:until]):
        if position > number and (other.ordered or leaves_a_trace(other, given)):
            return not unchecked
        if position != number and may_reject(other):  # It would have refused the same indices.
            unchecked -= {ref[:3] for ref in _indices_of(other)}
    return True

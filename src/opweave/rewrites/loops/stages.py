"""Which operators become loops, and with which stages."""

from typing import Any

import torch

from opweave.ir.loops import TYPES
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import borders_of, nest_of, same_or_apart, strides_in, value_now
from opweave.rewrites.loops.channel_norms import CHANNEL_NORMS
from opweave.rewrites.loops.elementwise import NAMES, elementwise_stage
from opweave.rewrites.loops.gathers import GATHERS
from opweave.rewrites.loops.losses import LOSSES
from opweave.rewrites.loops.reductions import REDUCTIONS
from opweave.rewrites.loops.stage import NewBuffer, Stage

OF_FLOAT_TENSORS = REDUCTIONS | CHANNEL_NORMS | LOSSES | GATHERS
_SMALL_COUNT = 4096  # Up to here, a call of PyTorch's costs more than a poor walk through memory.
_NEAR_STRIDE = 4


def stages_of(instruction: Instruction, new_buffer: NewBuffer) -> list[Stage]:
    """None at all if it stays as it is."""
    op = instruction.op
    is_known = op in OF_FLOAT_TENSORS or (op.namespace == "aten" and instruction.type.removesuffix("_") in NAMES)
    if not is_known or not _has_plain_tensors(instruction):
        return []
    if op in OF_FLOAT_TENSORS:
        has_constants = any(isinstance(arg, torch.Tensor) for arg in instruction.args)
        is_float = not has_constants and instruction.args[0].dtype.is_floating_point
        stages = OF_FLOAT_TENSORS[op](instruction, new_buffer) if is_float else []
    else:
        stages = list(filter(None, [elementwise_stage(instruction)]))
    return stages if all(map(_suits_a_loop, stages)) else []


def _has_plain_tensors(instruction: Instruction) -> bool:
    results = list(filter(None, instruction.results))
    if not results and not instruction.writes:
        return False
    refs = [*instruction.operands(), *results]
    are_plain = all(ref.dtype in TYPES and 0 not in ref.sizes for ref in refs) and all(ref.is_dense for ref in results)
    return are_plain and all(map(_is_plain_argument, instruction.args))


def _is_plain_argument(arg: Any) -> bool:
    if isinstance(arg, torch.Tensor):
        return arg.dim() == 0 and arg.dtype in TYPES
    return not isinstance(arg, complex) and not (type(arg) is int and abs(arg) >= 2**63)


def _suits_a_loop(stage: Stage) -> bool:
    accesses = stage.accesses
    nest = nest_of({stage.count}.union(*map(borders_of, accesses)), stage.row_size)
    if nest is None or not stage.stores:
        return False
    if not all(same_or_apart(store.access, term.detail) for store in stage.stores for term in stage.loads):
        return False
    if any(_overlaps_itself(store.access) for store in stage.stores if stage.row_size is None and not store.is_total):
        return False
    widest_stride = max(value_now(strides_in(nest, access)[-1]) for access in accesses)
    return value_now(stage.count) <= _SMALL_COUNT or widest_stride <= _NEAR_STRIDE


def _overlaps_itself(access: Ref) -> bool:
    """It errs towards yes."""
    extent = 1
    for stride, size in sorted(zip(access.strides, access.sizes, strict=True)):
        if stride < extent:
            return True
        extent += (size - 1) * stride
    return False

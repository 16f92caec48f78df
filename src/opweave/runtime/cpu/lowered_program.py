"""A program as the executor takes it: loops are calls of machine code, and write over operands that are spent."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import torch

from opweave.core.graph import Buffer
from opweave.ir.loops import LoopArguments
from opweave.ir.program import Instruction, Program, Ref
from opweave.kernels.loops.operator import header_of

ours = torch.ops.opweave


def is_custom(instruction: Instruction) -> bool:
    op = instruction.op
    return bool(op._opname.startswith("custom_") if op.namespace == "opweave" else op.namespace != "aten")


@cache
def _places_results(kernel: Any) -> bool:
    return kernel.name() in ours.placing_kernels()


class LoweredProgram:
    def __init__(self, program: Program, kernels: Sequence[list[Any]], first: int) -> None:
        """`first` is the number of its first instruction in the plan's graph."""
        self.program, self.first = _with_loops_lowered(program), first
        pairs = zip(self.program.instructions, kernels, strict=True)
        self.kernels = [[item.op] if item.op is ours.call_loop.default else own for item, own in pairs]

    @cached_property
    def buffers(self) -> dict[int, Buffer]:
        """Those that it makes. Their sizes may be expressions."""
        made: dict[int, tuple[int, Ref]] = {}
        users: dict[int, list[int]] = defaultdict(list)
        for op, instruction in enumerate(self.program.instructions, self.first):
            for buffer in {ref.buffer for ref in instruction.operands()}:
                users[buffer].append(op)
            for ref in filter(None, instruction.results):
                made.setdefault(ref.buffer, (op, ref))
        kept = {ref.buffer for ref in self.program.outputs}
        return {
            buffer: Buffer(ref.extent_bytes, op, tuple(users[buffer]), buffer in kept)
            for buffer, (op, ref) in made.items()
        }

    def placeable(self, chosen: Sequence[int]) -> set[int]:
        """The buffers that may lie in the block, with these kernels."""
        places = [_places_results(own[number]) for own, number in zip(self.kernels, chosen, strict=True)]
        found = {number for number, own in self.buffers.items() if places[own.producer - self.first] and not own.kept}
        return found - _shown_to_python(self.program)


def _shown_to_python(program: Program) -> set[int]:
    """It may keep those tensors, so they need memory of their own."""
    in_python = [item for item in program.instructions if is_custom(item) or item.op is ours.require.default]
    return {ref.buffer for item in in_python for ref in (*item.operands(), *item.results) if ref}


def _with_loops_lowered(program: Program) -> Program:
    """An operand is spent if this is the only operator to read it since it was written, so no edge is added."""
    last_user = {ref.buffer: number for number, item in enumerate(program.instructions) for ref in item.operands()}
    held = _shown_to_python(program) | {ref.buffer for ref in (*program.inputs, *program.outputs)}
    bases, was_read, homes = program.bases(), set[int](), dict[int, int]()

    def at_home(ref: Ref) -> Ref:
        return ref._replace(buffer=homes[ref.buffer]) if ref.buffer in homes else ref

    instructions = []
    for number, item in enumerate(program.instructions):
        touched = {ref.buffer for ref in item.operands()}
        if item.op is ours.loop.default:
            loop = LoopArguments(*item.args)
            spent = {buffer for buffer in touched - held - was_read if last_user[buffer] == number}
            for result, buffer in _overwritten_by(loop, item.results, spent, bases).items():
                homes[result] = homes.get(buffer, buffer)
            item = replace(item, op=ours.call_loop.default, args=tuple(loop._replace(code=header_of(loop.code))))
        was_read |= touched
        was_read.difference_update(item.writes)
        if any(ref.buffer in homes for ref in (*item.operands(), *item.results) if ref):
            results, writes = (
                tuple(ref and at_home(ref) for ref in item.results),
                [homes.get(own, own) for own in item.writes],
            )
            item = replace(item, args=item.args_with(at_home), results=results, writes=tuple(writes))
        instructions.append(item)
    return replace(program, instructions=instructions, outputs=list(map(at_home, program.outputs)))


def _overwritten_by(
    loop: LoopArguments, results: Sequence[Any], spent: set[int], bases: dict[int, Ref]
) -> dict[int, int]:
    """By result: a spent buffer of its size, which the loop reads only where it then writes."""
    buffers, found = [ref.buffer for ref in (*loop.read, *loop.written)], dict[int, int]()
    for own_slot, result in enumerate(results, len(buffers)):
        for slot, ref in enumerate(loop.read):
            is_free = ref.buffer in spent and ref.buffer not in found.values() and buffers.count(ref.buffer) == 1
            base = bases[ref.buffer]
            is_alike = (ref.dtype, base.dtype, ref.offset, base.numel) == (result.dtype, result.dtype, 0, result.numel)
            if is_free and is_alike and base.is_dense and loop.strides_of(slot) == loop.strides_of(own_slot):
                found[result.buffer] = ref.buffer
                break
    return found

"""Drop backward operators whose results nobody uses. Forward ones stay, since they may raise."""

from dataclasses import replace

from opweave.ir.program import Program


def prune(program: Program) -> Program:
    needed = {ref.buffer for ref in (*program.inputs, *program.outputs)}
    kept = []
    for instruction in reversed(program.instructions):
        made = [*instruction.writes, *(ref.buffer for ref in instruction.results if ref)]
        if instruction.phase == "forward" or instruction.ordered or not made or not needed.isdisjoint(made):
            needed.update(ref.buffer for ref in instruction.operands())
            kept.append(instruction)
    return replace(program, instructions=kept[::-1])

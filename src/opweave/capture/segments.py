"""Cuts a program at its gate, for callers that run the backward pass later."""

from dataclasses import dataclass, replace

from opweave.capture.program import Program


@dataclass(frozen=True)
class Segment:
    program: Program
    first: int  # The position of its first instruction in the whole.


def cut_at_gate(program: Program, graph_inputs: int, graph_outputs: int) -> tuple[Segment, Segment]:
    """The forward part also returns the buffers that the backward part needs, which takes them before its seeds."""
    cut = sum(instruction.phase == "forward" for instruction in program.instructions)
    forward, backward = program.instructions[:cut], program.instructions[cut:]
    before = replace(program, instructions=forward, inputs=program.inputs[:graph_inputs])
    needed = {ref.buffer for instruction in backward for ref in instruction.operands()}
    needed.update(ref.buffer for ref in program.outputs[graph_outputs:])
    saved = [base for buffer, base in before.bases().items() if buffer in needed]
    before.outputs = [*program.outputs[:graph_outputs], *saved]
    after = replace(
        program,
        instructions=backward,
        inputs=[*saved, *program.inputs[graph_inputs:]],
        outputs=program.outputs[graph_outputs:],
    )
    return Segment(before, 0), Segment(after, cut)

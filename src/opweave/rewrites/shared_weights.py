"""Leave the gradient of a weight that several modules use in its parts, so that each stays on the rank that made it."""

from dataclasses import replace

import torch

from opweave.capture.record.recording import Capture
from opweave.ir.program import Program, Ref
from opweave.ir.prune import prune


def with_partial_gradients(capture: Capture) -> tuple[Program, list[tuple[int, Ref]]]:
    """Also returns (input, part) for each part of each gradient. All gradients must be dense."""
    program = capture.program
    modules: dict[int, set[str]] = {}
    for instruction in program.instructions:
        if instruction.phase != "forward":
            continue
        for ref in instruction.operands():
            modules.setdefault(ref.buffer, set()).add(instruction.place.layer)
    written = {buffer for instruction in program.instructions for buffer in instruction.writes}
    sums = {
        item.results[0]: item.args[:2]
        for item in program.instructions
        if item.op is torch.ops.aten.add.Tensor and item.phase != "forward" and item.args[2] == 1
    }

    def parts_of(ref: Ref) -> list[Ref]:
        terms = sums.get(ref, ())
        alike = [term for term in terms if type(term) is Ref and (term.sizes, term.dtype) == (ref.sizes, ref.dtype)]
        if len(alike) < 2 or not written.isdisjoint(part.buffer for part in (ref, *alike)):
            return [ref]
        return [part for term in alike for part in parts_of(term)]

    parts = [
        (position, part)
        for position, (whole,) in capture.gradients
        for part in (parts_of(whole) if len(modules.get(program.inputs[position].buffer, ())) > 1 else [whole])
    ]
    outputs = [ref for ref in capture.outputs if type(ref) is Ref] + [part for _, part in parts]
    return prune(replace(program, outputs=outputs)), parts

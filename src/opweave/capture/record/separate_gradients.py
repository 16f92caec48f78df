"""Make input and weight gradients separate operators, and label each backward operator as one or the other."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from opweave.ir.program import Instruction, Program, Ref

# Their last argument is a mask of (input, weight, bias), and computing the parts apart repeats no work.
_SPLITTABLE = frozenset({"convolution_backward", "native_layer_norm_backward"})
_SUMS = frozenset({"add", "add_", "copy_", "clone", "_to_copy"})


def separate_gradients(program: Program, gradients: Mapping[int, tuple[Ref, ...]]) -> Program:
    """`gradients` is keyed by input buffer.

    A weight gradient feeds the parameters of one layer only, and is that layer's own or is only summed on the way.
    """
    instructions = [part for instruction in program.instructions for part in _split(instruction)]
    feeds: dict[int, str | None] = {}  # Buffer -> the one layer it feeds; None for several, or for an input.
    for buffer, parts in gradients.items():
        name = program.parameter_names.get(buffer)
        feeds.update({ref.buffer: name if name is None else name.rpartition(".")[0] for ref in parts})
    summands = set(feeds)
    for number in reversed(range(len(instructions))):
        instruction = instructions[number]
        if instruction.phase in ("forward", "update"):
            continue
        made = [*instruction.writes, *(ref.buffer for ref in instruction.results if ref)]
        layers = {feeds[buffer] for buffer in made if buffer in feeds}
        layer = layers.pop() if len(layers) == 1 else None
        if layer is not None and (summands.issuperset(made) or (layer and layer == instruction.place.layer)):
            instructions[number] = replace(instruction, phase="weight_grad")
        for ref in instruction.operands():
            feeds[ref.buffer] = layer if feeds.get(ref.buffer, layer) == layer else None
            if instruction.type in _SUMS and summands.issuperset(made):
                summands.add(ref.buffer)
    return replace(program, instructions=instructions)


def _split(instruction: Instruction) -> Iterator[Instruction]:
    if instruction.type in _SPLITTABLE:
        *args, (wants_input, *wants_weights) = instruction.args
        if wants_input and any(wants_weights):
            first, *rest = instruction.results
            yield replace(instruction, args=(*args, [True, False, False]), results=(first, None, None))
            yield replace(instruction, args=(*args, [False, *wants_weights]), results=(None, *rest))
            return
    yield instruction

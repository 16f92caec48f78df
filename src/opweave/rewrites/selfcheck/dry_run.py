"""Runs eager's program on the step's real inputs, to get the operands for each claim. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch

from opweave.capture.pieces import GIVEN, Value
from opweave.capture.program import Instruction, Ref, flat_view
from opweave.rewrites.selfcheck.claims import Claim
from opweave.rewrites.selfcheck.dataflow import Dataflow, Memory, Operation, perform

_WITHOUT_EFFECTS = ("get_random_state", "set_random_state", "update")  # Of ours, on copies and in a forked generator.


class DryRunError(Exception):
    """Eager's own program raised."""


def operands_for(
    claims: Sequence[Claim], eager: Dataflow, inputs: Sequence[torch.Tensor]
) -> Iterator[tuple[Claim, Memory]]:
    """Call it with the generator forked. Inputs that are not given, such as a region's seeds, are drawn."""
    due: dict[int, list[Claim]] = defaultdict(list)
    for claim in claims:
        due[claim.operation.instruction.origin].append(claim)
    operations = eager.operations[: max(due, default=-1) + 1]
    uses_left = Counter(value for claim in claims for value in _needs(claim))
    unneeded = set()  # Such as most weight gradients, which would also keep their activations alive.
    for number, (instruction, reads, makes) in reversed(list(enumerate(operations))):
        if instruction.phase == "forward" or any(uses_left[value] for value in makes.values()):
            uses_left.update(reads.values())
        else:
            unneeded.add(number)
    generator = torch.Generator().manual_seed(0)
    memory = {
        Value(ref.buffer): flat_view(tensor, ref) for ref, tensor in zip(eager.program.inputs, inputs, strict=False)
    }
    memory |= {Value(ref.buffer): _drawn(ref, generator) for ref in eager.program.inputs[len(inputs) :]}

    def release(values: Sequence[Value]) -> None:
        for value in values:
            uses_left[value] -= 1
            if not uses_left[value]:
                memory.pop(value, None)

    def results_of(operation: Operation) -> Memory:
        if may_have_effects(operation.instruction):
            return {value: _drawn(eager.bases[buffer], generator) for buffer, value in operation.makes.items()}
        spent = [value for value in operation.reads.values() if uses_left[value] == 1 and value.writer != GIVEN]
        try:
            return perform(operation, memory, spent)
        except Exception as error:
            raise DryRunError from error

    for number, operation in enumerate(operations):
        if number not in unneeded:
            memory |= {value: flat for value, flat in results_of(operation).items() if uses_left[value]}
            release(list(operation.reads.values()))
        for claim in due[number]:
            yield claim, {value: memory[value] for value in _needs(claim) if value in memory}
            release(_needs(claim))


def may_have_effects(instruction: Instruction) -> bool:
    """A custom operator must run once for each call, so a dry run makes its results up."""
    return instruction.op.namespace != "aten" and instruction.type not in _WITHOUT_EFFECTS


def _needs(claim: Claim) -> list[Value]:
    return list(dict.fromkeys([*claim.own_needs, *claim.reference_needs]))


def _drawn(base: Ref, generator: torch.Generator) -> torch.Tensor:
    """Whole numbers are zero, which is the likeliest valid index."""
    flat = torch.zeros(base.extent_bytes // base.dtype.itemsize, dtype=base.dtype, device="cpu")
    return flat.uniform_(generator=generator) if flat.is_floating_point() else flat

"""A program as operations on values, so that any part of it can run apart and change nothing.

A value is a buffer as one of eager's instructions left it. A rewritten program's values take eager's names, so the two
programs can be given the same operands and asked for the same results.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from opweave.ir.evaluation import evaluate
from opweave.ir.pieces import GIVEN, Value
from opweave.ir.program import Instruction, Program, Ref, flat_view, view_of

Memory = dict[Value, torch.Tensor]  # Each value's whole buffer, flat.
Disturb = Callable[[torch.Tensor], torch.Tensor]


class Operation(NamedTuple):
    instruction: Instruction
    reads: Mapping[int, Value]  # By buffer, as is the next.
    makes: Mapping[int, Value]  # New, or written in place.


class Dataflow:
    def __init__(self, program: Program, eager: "Dataflow | None" = None) -> None:
        """For a rewritten program, `eager` is the one that it stands for."""
        self.program, self.bases = program, program.bases()
        self.operations: list[Operation] = []
        self.maker: dict[Value, int] = {}
        self._writers: dict[int, list[int]] = defaultdict(list)
        self.latest = {ref.buffer: Value(ref.buffer) for ref in program.inputs}
        shared = eager._names_for(program) if eager else {}
        first_own = len(eager.operations) if eager else 0
        for number, instruction in enumerate(program.instructions):
            reads = {ref.buffer: self.latest[ref.buffer] for ref in instruction.operands()}
            makes = {}
            for buffer in _changed_by(instruction):
                value = makes[buffer] = self.latest[buffer] = shared.get(
                    (buffer, number), Value(buffer, first_own + number)
                )
                self.maker[value] = number
                self._writers[buffer].append(number)
            self.operations.append(Operation(instruction, reads, makes))

    def has(self, value: Value) -> bool:
        return value in self.maker or (value.writer == GIVEN and value.buffer in self.bases)

    def _names_for(self, rewritten: Program) -> dict[tuple[int, int], Value]:
        """By buffer and position there. Of several writes that lead to one of our values, the last has its name."""
        given = {ref.buffer for ref in self.program.inputs}
        last: dict[Value, tuple[int, int]] = {}
        for number, instruction in enumerate(rewritten.instructions):
            for buffer in self.bases.keys() & _changed_by(instruction):
                value = self._after(buffer, instruction.origin)
                if value.writer != GIVEN or buffer in given:
                    last[value] = buffer, number
        return {place: value for value, place in last.items()}

    def _after(self, buffer: int, number: int) -> Value:
        writers = self._writers[buffer]
        earlier = writers[: bisect_right(writers, number)]
        return Value(buffer, earlier[-1] if earlier else GIVEN)

    def leading_to(self, values: Collection[Value], follows: Callable[[Value], bool]) -> list[Operation]:
        """The makers of the values that `follows` accepts, and so on backwards; in the program's order."""
        numbers: set[int] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            if value in self.maker and self.maker[value] not in numbers and follows(value):
                numbers.add(self.maker[value])
                waiting += self.operations[self.maker[value]].reads.values()
        return [self.operations[number] for number in sorted(numbers)]


def _changed_by(instruction: Instruction) -> list[int]:
    return [*instruction.writes, *(ref.buffer for ref in instruction.results if ref)]


def needs_of(operations: Sequence[Operation]) -> list[Value]:
    made = {value for operation in operations for value in operation.makes.values()}
    read = (value for operation in operations for value in operation.reads.values())
    return [value for value in dict.fromkeys(read) if value not in made]


def run(
    operations: Sequence[Operation], given: Memory, wanted: Collection[Value], disturb: Disturb | None = None
) -> Memory:
    """Returns the wanted values, and drops the others after their last use. `disturb` changes every value."""
    uses_left = Counter([*wanted, *(value for operation in operations for value in operation.reads.values())])

    def needed(values: Memory) -> Memory:
        return {value: disturb(flat) if disturb else flat for value, flat in values.items() if uses_left[value]}

    memory = needed(given)
    for operation in operations:
        made = perform(operation, memory)
        for value in operation.reads.values():
            uses_left[value] -= 1
            if not uses_left[value]:
                del memory[value]
        memory |= needed(made)
        del made
    return memory


def perform(operation: Operation, memory: Memory, spent: Collection[Value] = ()) -> Memory:
    """Returns what it makes. It writes to a copy, unless the operand is `spent`."""
    instruction = operation.instruction
    buffers = {buffer: memory[value] for buffer, value in operation.reads.items()}
    for buffer in set(instruction.writes):
        if operation.reads[buffer] not in spent:
            buffers[buffer] = buffers[buffer].clone()
    for ref, tensor in evaluate(instruction, lambda ref: view_of(buffers[ref.buffer], ref)).items():
        if (tensor.shape, tensor.dtype) != (ref.sizes, ref.dtype):
            raise ValueError(f"it returned {tensor.dtype} of shape {tuple(tensor.shape)}")
        buffers[ref.buffer] = flat_view(tensor, ref)
    return {value: buffers[buffer] for buffer, value in operation.makes.items()}


def in_layout(flat: torch.Tensor, recorded: Ref, moved: Ref) -> torch.Tensor:
    result = torch.empty_like(flat)
    view_of(result, moved).copy_(view_of(flat, recorded))
    return result

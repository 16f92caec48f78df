"""Works out what a rewritten program claims: for each operator, the stretch of eager's that gives the same values.

It is derived from the two programs alone, so a rewrite cannot vouch for itself. An operator that reads an outdated
value, or the right one in the wrong layout, makes a claim that fails like one with wrong arithmetic.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opweave.ir.pieces import Value
from opweave.ir.program import Instruction, Ref
from opweave.machine.software import digest_of
from opweave.rewrites.selfcheck.dataflow import Dataflow, Operation, needs_of

KernelsFor = Callable[[Instruction], list[Any]]


class Look(NamedTuple):
    value: Value
    ref: Ref


@dataclass(frozen=True, eq=False)
class Claim:
    operation: Operation  # Of the rewritten program.
    preparation: list[Operation]  # Makes those of its operands that eager's program does not have.
    reference: list[Operation]  # Eager's.
    alike: list[tuple[Look, Look]]  # Eager's and ours. Empty if only kernels are in question.
    only_operands: bool  # It is eager's operator on copies, so those are compared and it need not run.
    kernels: list[Any]  # Each claims the results of `operation`.
    relaid: dict[int, Ref]  # Of the buffers that it needs.

    @cached_property
    def own_needs(self) -> list[Value]:
        return needs_of([*self.preparation, self.operation])

    @cached_property
    def reference_needs(self) -> list[Value]:
        """With its results, which the dry run has anyway."""
        return list(dict.fromkeys([*needs_of(self.reference), *(look.value for look, _ in self.alike)]))

    @cached_property
    def signature(self) -> str:
        """Equal for claims that differ only in which buffers they are about, as those of repeated layers do."""
        buffers: dict[int, int] = {}
        values: dict[Value, int] = {}

        def described(item: Any) -> Hashable:
            if type(item) is Ref:
                return buffers.setdefault(item.buffer, len(buffers)), *item[1:], item.buffer in self.relaid
            if type(item) is Value:
                return values.setdefault(item, len(values))
            if isinstance(item, list | tuple):
                return tuple(map(described, item))
            return repr(item.flatten()[:8].tolist() if isinstance(item, torch.Tensor) else item)

        operations = [
            (item.op, item.args, item.results, list(reads.values()), list(makes.values()))
            for item, reads, makes in (*self.reference, *self.preparation, self.operation)
        ]
        return digest_of(described([operations, self.alike, self.kernels]))


def has_same_effects(eager: Dataflow, rewritten: Dataflow) -> bool:
    """Whether both return the same values, leave the same in their inputs, and make the same draws in one order."""

    def effects(flow: Dataflow) -> tuple[object, ...]:
        visible = [*flow.program.inputs, *flow.program.outputs]
        ordered = [item.op for item in flow.program.instructions if item.ordered]
        return visible, [(flow.latest.get(ref.buffer), flow.program.relaid.get(ref.buffer)) for ref in visible], ordered

    return effects(eager) == effects(rewritten)


def claims_of(eager: Dataflow, rewritten: Dataflow, kernels_for: KernelsFor) -> Iterator[Claim]:
    relaid = rewritten.program.relaid
    kept = {operation.instruction.origin for operation in rewritten.operations}
    for operation in rewritten.operations:
        instruction = operation.instruction
        original, kernels = eager.operations[instruction.origin], kernels_for(instruction)[1:]
        results = [value for value in operation.makes.values() if eager.has(value)]
        same_call = relaid.keys().isdisjoint(operation.makes) and _is_same_call(original.instruction, instruction)
        same_operands = relaid.keys().isdisjoint(operation.reads) and original.reads == operation.reads
        is_changed = bool(results) and not (same_call and same_operands)
        if not is_changed and not kernels:
            continue
        preparation = rewritten.leading_to(operation.reads.values(), lambda value: not eager.has(value))
        needs = needs_of([*preparation, operation])
        reference: list[Operation] = []
        alike: list[tuple[Look, Look]] = []
        if is_changed and same_call:
            pairs = zip(original.instruction.operands(), instruction.operands(), strict=True)
            alike = [(Look(original.reads[a.buffer], a), Look(operation.reads[b.buffer], b)) for a, b in pairs]
        elif is_changed:
            others_turns = kept - {item.instruction.origin for item in (*preparation, operation)}
            reference = _stretch_for(eager, results, needs, others_turns)
            bases = [(value, eager.bases[value.buffer]) for value in results]
            alike = [(Look(value, base), Look(value, relaid.get(value.buffer, base))) for value, base in bases]
        layouts = {value.buffer: relaid[value.buffer] for value in needs if value.buffer in relaid}
        yield Claim(operation, preparation, reference, alike, is_changed and same_call, kernels, layouts)


def _stretch_for(eager: Dataflow, results: list[Value], operands: list[Value], others: set[int]) -> list[Operation]:
    """Back from the results, as far as our operator's own operands or the instructions that `others` stand for."""
    return eager.leading_to(
        results, lambda value: value in results or (value not in operands and eager.maker[value] not in others)
    )


def _is_same_call(original: Instruction, instruction: Instruction) -> bool:
    """Apart from which buffers it reads."""

    def call(item: Instruction) -> tuple[object, ...]:
        return item.op, item.results, item.writes, item.args_with(lambda ref: ref._replace(buffer=-1))

    return call(original) == call(instruction)

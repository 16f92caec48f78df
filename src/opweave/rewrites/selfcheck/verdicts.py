"""Puts one claim to the test, on given operands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opweave.capture.program import Ref, row_major, view_of
from opweave.rewrites.selfcheck.claims import Claim, Look
from opweave.rewrites.selfcheck.comparison import Comparison, Outcome, compare
from opweave.rewrites.selfcheck.dataflow import Dataflow, Disturb, Memory, Operation, in_layout, run

_MOST_PRODUCT_BYTES, _CORNER = 2**25, 1536  # The corner is a multiple of the kernels' tiles.


def verdicts_on(claim: Claim, operands: Memory, eager: Dataflow) -> Iterator[tuple[Any, Comparison]]:
    """First on the rewrite, with None for the kernel; then on each kernel, against the rewritten operator."""
    if not claim.alike:
        claim = replace(claim, operation=_corner_of(claim.operation))
    operations = [*claim.reference, *claim.preparation, claim.operation]
    dtypes = {ref.dtype for item, _, _ in operations for ref in (*item.operands(), *item.results) if ref}
    instruction = claim.operation.instruction
    made = [
        *filter(None, instruction.results),
        *(ref for ref in instruction.operands() if ref.buffer in instruction.writes),
    ]
    made_looks = [Look(claim.operation.makes[ref.buffer], ref) for ref in made]
    own_looks = [look for _, look in claim.alike]
    try:
        prepared = run(claim.preparation, _in_our_layouts(claim, operands, eager))
        if claim.only_operands:
            actual = _seen(prepared, own_looks)
            own = _outcome([claim.operation], prepared, made_looks) if claim.kernels else []
        else:
            both = _outcome([claim.operation], prepared, [*own_looks, *made_looks])
            actual, own = both[: len(own_looks)], both[len(own_looks) :]
    except Exception as error:
        yield None, Comparison(Outcome.WRONG, None, repr(error))
        return
    if claim.alike:
        given = {value: operands[value] for value in claim.reference_needs}
        looks = [look for look, _ in claim.alike]
        yield None, compare(actual, _seen(given, looks), partial(_outcome, claim.reference, given, looks), dtypes)
    prepared = {value: prepared[value] for value in claim.operation.reads.values()}
    for kernel in claim.kernels:
        alternative = claim.operation._replace(instruction=replace(instruction, op=kernel))
        try:
            actual = _outcome([alternative], prepared, made_looks)
        except Exception as error:
            yield kernel, Comparison(Outcome.WRONG, None, repr(error))
        else:
            yield kernel, compare(actual, own, partial(_outcome, [claim.operation], prepared, made_looks), dtypes)


def _corner_of(operation: Operation) -> Operation:
    """A huge product is tested on a corner, with the same ragged edges. All of it would be in memory five times."""
    instruction = operation.instruction
    if instruction.op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        return operation
    result = instruction.target
    if max(ref.extent_bytes for ref in (result, *instruction.operands())) <= _MOST_PRODUCT_BYTES:
        return operation

    def corner(ref: Ref) -> Ref:
        return ref._replace(sizes=tuple(min(size, _CORNER + size % _CORNER) for size in ref.sizes))

    result = corner(result)._replace(strides=row_major(corner(result).sizes))
    return operation._replace(instruction=replace(instruction, args=instruction.args_with(corner), results=(result,)))


def _in_our_layouts(claim: Claim, operands: Memory, eager: Dataflow) -> Memory:
    memory = {value: operands[value] for value in claim.own_needs}
    for value, flat in memory.items():
        if moved := claim.relaid.get(value.buffer):
            memory[value] = in_layout(flat, eager.bases[value.buffer], moved)
    return memory


def _outcome(
    operations: Sequence[Operation], given: Memory, looks: Sequence[Look], disturb: Disturb | None = None
) -> list[torch.Tensor]:
    """What the looks show afterwards. If they draw, also the generator's new state; the old one is restored."""
    if disturb:
        given = {value: disturb(flat) for value, flat in given.items()}
    if not any(operation.instruction.ordered for operation in operations):
        return _seen(run(operations, given, disturb), looks)
    with torch.random.fork_rng(devices=[]):
        return [*_seen(run(operations, given, disturb), looks), torch.get_rng_state()]


def _seen(memory: Memory, looks: Sequence[Look]) -> list[torch.Tensor]:
    return [view_of(memory[value], ref) for value, ref in looks]

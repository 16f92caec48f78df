"""Puts one claim to the test, on given operands."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opweave.capture.draws import mark_draws, private_draws
from opweave.ir.program import Ref, row_major, view_of
from opweave.rewrites.selfcheck.claims import Claim, Look
from opweave.rewrites.selfcheck.comparison import Comparison, Outcome, compare
from opweave.rewrites.selfcheck.dataflow import Dataflow, Disturb, Memory, Operation, in_layout, run
from opweave.rewrites.selfcheck.digest import digest_of
from opweave.rewrites.selfcheck.dry_run import DryRun

_MOST_PRODUCT_BYTES, _CORNER = 2**25, 1536  # The corner is a multiple of the kernels' tiles.
_RESULTS_AT_ONCE = 2  # In a disturbed run: a result, and its disturbed copy.

Verdict = tuple[Any, Comparison]  # With the kernel, or None for the rewrite.


class _FailedError(Exception):
    """Our operator raised."""


def verdicts_on(claim: Claim, dry_run: DryRun, eager: Dataflow) -> list[Verdict]:
    """First on the rewrite; then on each kernel, against the rewritten operator.

    Ours run before eager's results are asked for, and each result is digested at once, so they take turns in memory.
    """
    if not claim.alike:
        claim = replace(claim, operation=_corner_of(claim.operation))
    operations = [*claim.reference, *claim.preparation, claim.operation]
    dtypes = {ref.dtype for item, _, _ in operations for ref in (*item.operands(), *item.results) if ref}
    try:
        actual, on_kernels = _test_ours(claim, dry_run, eager, dtypes)
    except _FailedError as error:
        return [(None, Comparison(Outcome.WRONG, None, str(error)))]
    if not claim.alike:
        return on_kernels
    given, looks = dry_run.values(claim.reference_needs), [look for look, _ in claim.alike]
    rerun = partial(_disturbed_outcome, dry_run, 0, claim.reference, given, looks)
    return [(None, compare(actual, _seen(given, looks), rerun, dtypes)), *on_kernels]


def _test_ours(
    claim: Claim, dry_run: DryRun, eager: Dataflow, dtypes: set[torch.dtype]
) -> tuple[list[torch.Tensor], list[Verdict]]:
    """What the rewrite gives where eager's results are, and the verdicts on the kernels."""
    operation, instruction = claim.operation, claim.operation.instruction
    made_looks = [Look(operation.makes[ref.buffer], ref) for ref in _made_by(operation)]
    own_looks = [look for _, look in claim.alike]
    operands = dry_run.values(claim.own_needs)
    copies_bytes = sum(ref.extent_bytes for ref in claim.relaid.values()) + sum(map(_bytes_made_by, claim.preparation))
    dry_run.make_room(copies_bytes + _bytes_made_by(operation))
    try:
        prepared = run(claim.preparation, _in_our_layouts(claim, operands, eager), operation.reads.values())
        if claim.only_operands:
            actual = _seen(prepared, own_looks)
            own = _outcome([operation], prepared, made_looks) if claim.kernels else []
        else:
            both = _outcome([operation], prepared, [*own_looks, *made_looks] if claim.kernels else own_looks)
            actual, own = both[: len(own_looks)], both[len(own_looks) :]
    except Exception as error:
        raise _FailedError(repr(error)) from None

    def verdict_on(kernel: Any) -> Comparison:
        try:
            found = _outcome([operation._replace(instruction=replace(instruction, op=kernel))], prepared, made_looks)
        except Exception as error:
            return Comparison(Outcome.WRONG, None, repr(error))
        rerun = partial(_disturbed_outcome, dry_run, copies_bytes, [operation], prepared, made_looks)
        return compare(found, own, rerun, dtypes)

    return actual, [(kernel, verdict_on(kernel)) for kernel in claim.kernels]


def _made_by(operation: Operation) -> list[Ref]:
    instruction = operation.instruction
    written = [ref for ref in instruction.operands() if ref.buffer in instruction.writes]
    return [*filter(None, instruction.results), *written]


def _bytes_made_by(operation: Operation) -> int:
    return sum(ref.extent_bytes for ref in _made_by(operation))


def _corner_of(operation: Operation) -> Operation:
    """A huge product is tested on a corner, with the same ragged edges. All of it would take long."""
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


def _disturbed_outcome(
    dry_run: DryRun,
    held_bytes: int,
    operations: Sequence[Operation],
    given: Memory,
    looks: Sequence[Look],
    disturb: Disturb,
) -> list[torch.Tensor]:
    """`held_bytes` of what is given are not the dry run's."""
    made = {value for operation in operations for value in operation.makes.values()}
    given = {value: flat for value, flat in given.items() if value not in made}
    results_bytes = _RESULTS_AT_ONCE * max(map(_bytes_made_by, operations), default=0)
    dry_run.make_room(held_bytes + sum(flat.nbytes for flat in given.values()) + results_bytes)
    return _outcome(operations, given, looks, disturb)


def _outcome(
    operations: Sequence[Operation], given: Memory, looks: Sequence[Look], disturb: Disturb | None = None
) -> list[torch.Tensor]:
    """What the looks show afterwards. If they draw, also the state that they leave a private generator in."""
    wanted = [look.value for look in looks]
    if not any(operation.instruction.ordered for operation in operations):
        return _seen(run(operations, given, wanted, disturb), looks)
    with private_draws():
        return [*_seen(run(operations, given, wanted, disturb), looks), mark_draws()]


def _seen(memory: Memory, looks: Sequence[Look]) -> list[torch.Tensor]:
    return [digest_of(view_of(memory[value], ref)) for value, ref in looks]

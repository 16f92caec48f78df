"""Fuse chains of float32 element-wise operators into one pass over memory.

An operator joins the open chains whose results it reads, if it covers the same elements in the same order. A chain
stays open until anything else needs one of its results or overwrites one of its operands, and runs where its last
member stood. It stores only what is needed outside it. O(operators). Greedy: it never computes a value twice.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from opweave.capture.rejections import may_reject
from opweave.ir.program import Instruction, Program, Ref, row_major
from opweave.rewrites.formulas import Term, assemble, formula, has_formula
from opweave.rewrites.kernels import is_float32
from opweave.rewrites.uses import Uses, with_replaced

_MOST_MEMBERS = 32


class _Domain(NamedTuple):
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # The dimensions longer than 1, outermost first.
    phase: str
    unit: str

    def strides(self, ref: Ref) -> list[int]:
        """In that order, with 0 where `ref` is broadcast."""
        missing = len(self.sizes) - len(ref.sizes)
        return [
            0 if dim < missing or ref.sizes[dim - missing] == 1 else ref.strides[dim - missing] for dim in self.order
        ]


@dataclass(eq=False)
class _Chain:
    domain: _Domain
    members: list[int] = field(default_factory=list)
    read: set[Ref] = field(default_factory=set)
    changed: set[Ref] = field(default_factory=set)


def fuse_pointwise(program: Program) -> Program:
    chains = _chains(program)
    if not chains:
        return program
    uses = Uses(program)
    replacements: dict[int, list[Instruction]] = {}
    for chain in chains:
        if fused := _fused(chain, uses):
            replacements |= {member: [] for member in chain.members}
            replacements[chain.members[-1]] = [fused]
    return with_replaced(program, replacements)


def _domain_of(instruction: Instruction) -> _Domain | None:
    if not has_formula(instruction) or not is_float32(instruction):
        return None
    target = instruction.target
    order = sorted((dim for dim, size in enumerate(target.sizes) if size > 1), key=lambda dim: -target.strides[dim])
    domain = _Domain(target.sizes, tuple(order), instruction.phase, instruction.place.unit)
    if not order or target.strides[order[-1]] != 1 or not (instruction.writes or target.is_dense):
        return None
    fits = all(domain.strides(ref)[-1] <= 1 and _same_or_apart(ref, target) for ref in instruction.operands())
    return domain if fits else None


def _same_or_apart(a: Ref, b: Ref) -> bool:
    """Chunks of one tensor are apart if an inner block fits between them, and both within each outer step."""
    if a.buffer != b.buffer or a == b:
        return True
    if (a.sizes, a.strides) != (b.sizes, b.strides):
        return False
    distance, extent = abs(a.offset - b.offset), 1
    reach = distance + 1  # Of both together, over the dimensions so far.
    for stride, size in sorted((stride, size) for stride, size in zip(a.strides, a.sizes, strict=True) if size > 1):
        if stride < reach:
            extent += (size - 1) * stride
            if reach != distance + extent - (size - 1) * stride:
                return False
        reach += (size - 1) * stride
    return extent <= distance


def _chains(program: Program) -> list[_Chain]:
    chains: dict[_Chain, None] = {}
    open_on: dict[int, dict[_Chain, None]] = {}  # By the buffers that they touch.

    def close(chain: _Chain) -> None:
        for ref in chain.read | chain.changed:
            open_on[ref.buffer].pop(chain, None)

    given = {ref.buffer for ref in program.inputs}
    for number, instruction in enumerate(program.instructions):
        if may_reject(instruction):  # If it does, the earlier writes to inputs must have been made.
            for chain in {chain for buffer in given & open_on.keys() for chain in open_on[buffer]}:
                if any(ref.buffer in given for ref in chain.changed):
                    close(chain)
        domain, operands = _domain_of(instruction), set(instruction.operands())
        changed = {instruction.target} if domain else {ref for ref in operands if ref.buffer in instruction.writes}
        own = _Chain(domain, [number], operands, changed) if domain else None
        touched, written = {ref.buffer for ref in operands}, set(instruction.writes)
        for chain in sorted(
            {chain for buffer in touched for chain in open_on.get(buffer, ())}, key=lambda c: c.members
        ):
            if any(ref.buffer in touched for ref in chain.changed) or any(ref.buffer in written for ref in chain.read):
                close(chain)
                if own and _can_join(own, chain):
                    del chains[chain]
                    own = _Chain(
                        own.domain,
                        sorted(own.members + chain.members),
                        own.read | chain.read,
                        own.changed | chain.changed,
                    )
        if own:
            chains[own] = None
            for ref in own.read | own.changed:
                open_on.setdefault(ref.buffer, {})[own] = None
    return list(chains)


def _can_join(a: _Chain, b: _Chain) -> bool:
    if a.domain != b.domain or len(a.members) + len(b.members) > _MOST_MEMBERS:
        return False
    pairs = ((a.changed, b.read | b.changed), (b.changed, a.read))
    return all(_same_or_apart(one, other) for ones, others in pairs for one in ones for other in others)


def _fused(chain: _Chain, uses: Uses) -> Instruction | None:
    members = [uses.program.instructions[number] for number in chain.members]
    if len(members) == 1 and members[0].type == "clone":  # PyTorch has a plain copy for that.
        return None
    terms: dict[Ref, Term] = {}
    for member in members:
        term = formula(member, lambda ref: terms.setdefault(ref, Term(source=ref)))
        assert term is not None
        terms[member.target] = term
    made = [member.target for member in members if not member.writes]
    written = [ref for ref in dict.fromkeys(member.target for member in members) if ref not in made]
    results = [
        ref for ref in made if ref.buffer in uses.returned or not set(uses.users[ref.buffer]) <= set(chain.members)
    ]
    if not written and not results:
        return None
    sources, code, constants = assemble([terms[ref] for ref in (*written, *results)])
    flat = _flattened(chain.domain, [*sources, *written, *results])
    kinds = list(dict.fromkeys(member.type for member in members))
    return replace(
        members[-1],
        op=torch.ops.opweave.pointwise.default,
        args=([flat[ref] for ref in sources], [flat[ref] for ref in written], len(results), code, constants),
        results=tuple(flat[ref]._replace(strides=row_major(flat[ref].sizes)) for ref in results),
        writes=tuple(dict.fromkeys(ref.buffer for ref in written)),
        label="+".join(kinds),
    )


def _flattened(domain: _Domain, refs: list[Ref]) -> dict[Ref, Ref]:
    """All with the same sizes, outermost first, and as few dimensions as their strides allow."""
    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []
    for dim, strides in zip(domain.order, zip(*map(domain.strides, refs), strict=True), strict=True):
        size = domain.sizes[dim]
        if columns and columns[-1] == tuple(stride * size for stride in strides):
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(strides)
    return {
        ref: ref._replace(sizes=tuple(sizes), strides=strides)
        for ref, strides in zip(refs, zip(*columns, strict=True), strict=True)
    }

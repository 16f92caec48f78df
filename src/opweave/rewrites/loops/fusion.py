"""The rewrite itself: each chain becomes one instruction, which stores only what is needed outside it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.kernels import kernels_for
from opweave.rewrites.loops.accesses import value_now
from opweave.rewrites.loops.assembly import Assembly
from opweave.rewrites.loops.chains import Chain, Item, chains_of
from opweave.rewrites.loops.stages import stages_of
from opweave.rewrites.uses import with_replaced

_LARGE_SUM = 1 << 15


def generate_loops(program: Program) -> Program:
    changed, items = program.copy(), []
    for number, instruction in enumerate(program.instructions):
        stages = stages_of(instruction, changed.new_buffer)
        items += [Item(number, instruction, stage) for stage in stages] or [Item(number, instruction, None)]
    chains = chains_of(items, {ref.buffer for ref in program.inputs})
    chains = [chain for chain in chains if not _has_a_faster_kernel(chain, items)]
    if not chains:
        return program
    users: dict[int, set[int]] = defaultdict(set)  # By buffer: the items that touch it.
    for position, item in enumerate(items):
        for ref in item.stage.accesses if item.stage else item.instruction.operands():
            users[ref.buffer].add(position)
    for ref in program.outputs:
        users[ref.buffer].add(len(items))
    replacements: dict[int, list[Instruction]] = {
        items[member.item].number: [] for chain in chains for member in chain.members
    }
    for chain in sorted(chains, key=lambda chain: chain.members[-1].item):
        replacements[items[chain.members[-1].item].number] += _instructions_for(chain, items, users)
    return with_replaced(changed, replacements)


def _has_a_faster_kernel(chain: Chain, items: Sequence[Item]) -> bool:
    """A bias gradient that joins nothing. Our kernel adds short stretches in float32, and a loop all in float64."""
    instruction = items[chain.members[0].item].instruction
    is_alone_and_large = len(chain.members) == 1 and value_now(chain.count) >= _LARGE_SUM
    return is_alone_and_large and torch.ops.opweave.column_sum.default in kernels_for(instruction)


def _instructions_for(chain: Chain, items: Sequence[Item], users: dict[int, set[int]]) -> list[Instruction]:
    assert chain.nest is not None
    assembly, made = Assembly(chain.nest), dict[int, Ref]()
    members = [items[member.item] for member in chain.members]
    for member, (_, instruction, stage) in zip(chain.members, members, strict=True):
        assert stage is not None
        assembly.add(stage, member.row_size)
        stored = {store.access.buffer for store in stage.stores}
        made |= {ref.buffer: ref for ref in (*instruction.results, *stage.private) if ref and ref.buffer in stored}
    inside = {member.item for member in chain.members}
    if (loop := assembly.loop(list(made), lambda buffer: not users[buffer] <= inside)) is None:
        return []
    arguments, results = loop
    phases = [item.instruction.phase for item in members]
    # An error must name the operator that checks, since the user's handlers are found by its place.
    named = next((item for item in members if item.stage and item.stage.error), members[-1])
    fused = replace(
        named.instruction,
        op=torch.ops.opweave.loop.default,
        args=tuple(arguments),
        results=tuple(made[buffer]._replace(sizes=(made[buffer].numel,), strides=(1,)) for buffer in results),
        writes=tuple(dict.fromkeys(ref.buffer for ref in arguments.written)),
        phase="input_grad" if "input_grad" in phases else phases[-1],
        label="+".join(dict.fromkeys(item.instruction.type for item in members)),
    )
    return [fused]

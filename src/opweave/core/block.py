"""Where a plan's intermediate buffers lie in one block of memory, and the proof that none is overwritten in use."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from opweave.core.errors import InvalidPlanError
from opweave.core.graph import Buffer, Graph
from opweave.core.ordering import positions_in
from opweave.core.plan import Plan
from opweave.core.topology import Topology


@dataclass(frozen=True, slots=True)
class Block:
    size_bytes: int
    offsets: Mapping[int, int]  # By buffer. The others are allocated when they are made.
    holds: tuple[tuple[int, int], ...]  # (earlier, later): the later one overwrites what the earlier one uses.


def check_block(graph: Graph, plan: Plan, topology: Topology, buffers: Mapping[int, Buffer], block: Block) -> None:
    """Raise `InvalidPlanError` unless a buffer's users have all ended before anything else is made in its bytes.

    Only edges, holds and barriers count. The order within a lane does not, since lanes take each other's work.
    """
    position, finished_before = positions_in(plan.order), _finished_before(graph, plan, topology, block)
    spans = {number: (offset, offset + buffers[number].size_bytes) for number, offset in block.offsets.items()}
    borders = {border: rank for rank, border in enumerate(sorted({end for span in spans.values() for end in span}))}
    owners = np.full(len(borders), -1)  # By stretch between borders: the latest buffer there.
    for number in sorted(spans, key=lambda number: position[buffers[number].producer]):
        (start, end), producer = spans[number], buffers[number].producer
        if start < 0 or end > block.size_bytes or buffers[number].kept:
            raise InvalidPlanError(f"The result of {graph.ops[producer].name} cannot lie where the block has it.")
        stretches = owners[borders[start] : borders[end]]
        for earlier in set(stretches.tolist()) - {-1}:
            for user in (buffers[earlier].producer, *buffers[earlier].users):
                if not finished_before[producer] >> position[user] & 1:
                    names = graph.ops[producer].name, graph.ops[user].name
                    raise InvalidPlanError(f"{names[0]} may overwrite memory that {names[1]} is using.")
        stretches[:] = number


def _finished_before(graph: Graph, plan: Plan, topology: Topology, block: Block) -> list[int]:
    """By operator: a bit for each place in the order whose operator has ended when this one starts."""
    waits = [list(own) for own in graph.predecessors]
    for earlier, later in (*plan.holds, *block.holds):
        waits[later].append(earlier)
    position, barrier = positions_in(plan.order), plan.barrier_in(topology)
    finished, behind_barrier = [0] * len(waits), 0
    for place, op in enumerate(plan.order):
        if any(position[other] >= place for other in waits[op]):
            raise InvalidPlanError(f"{graph.ops[op].name} waits for a later operator, which would deadlock.")
        if plan.lanes[op] == barrier:
            finished[op], behind_barrier = (1 << place) - 1, (2 << place) - 1
            continue
        finished[op] = behind_barrier
        for other in waits[op]:
            finished[op] |= finished[other] | 1 << position[other]
    return finished

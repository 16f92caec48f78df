"""Arranges a program so that no weight has to move: for an evaluation, or another program of a placed model.

An operator that reads a weight goes to a rank that has it. Any other goes where it is wished, or else stays on the
rank of the operator before it. O(n). It balances nothing; the arrangement that placed the weights has seen to that.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from opweave.core.graph import Graph
from opweave.core.groups import Groups
from opweave.distributed.pipeline.staging import Arrangement, Homes, Staged, Turn
from opweave.ir.program import Program


def ranks_beside_weights(
    program: Program, homes: Homes, together: Sequence[Sequence[int]], wishes: Mapping[int, int]
) -> list[int]:
    """By instruction. Those in each set of `together` share a rank."""
    groups: Groups[int] = Groups()
    for ops in together:
        for op in ops:
            groups.join(ops[0], op)
    holders: dict[int, Sequence[int]] = {}  # By group, as is the next.
    chosen: dict[int, int] = {}
    for number, instruction in enumerate(program.instructions):
        for ref in instruction.operands():
            if ref.buffer in homes:
                holders.setdefault(groups.leader(number), homes[ref.buffer])
    ranks, rank = [], 0
    for number in range(len(program.instructions)):
        group, rank = groups.leader(number), wishes.get(number, rank)
        if rank not in (able := holders.get(group, [rank])):
            rank = next((later for later in able if later > rank), able[0])
        ranks.append(rank := chosen.setdefault(group, rank))
    return ranks


def in_pieces(graph: Graph, rank_of: Sequence[int], order: Sequence[int]) -> Arrangement:
    """A piece ends wherever a tensor leaves or enters its rank."""
    sends = {
        source for op, rank in zip(graph.ops, rank_of, strict=True) for source in op.inputs if rank_of[source] != rank
    }
    arrangement = Arrangement([], [])
    growing: dict[int, list[int]] = {}
    for op in order:
        rank = rank_of[op]
        if rank not in growing or any(rank_of[source] != rank for source in graph.ops[op].inputs):
            growing[rank] = []
            arrangement.groups.append(growing[rank])
            arrangement.ranks.append(rank)
        growing[rank].append(op)
        if op in sends:
            del growing[rank]
    return arrangement


def turns_in_waves(staged: Sequence[Staged], size: int) -> list[list[Turn]]:
    """Each micro-batch is one rank behind the one before; or waits for it, if they change a buffer."""
    is_in_turn = any(one.split.written for one in staged)
    waves = []
    for microbatch, one in enumerate(staged):
        hops = accumulate((int(rank != after and not is_in_turn) for rank, after in pairwise(one.ranks)), initial=0)
        waves += [(microbatch + hop, microbatch, piece) for piece, hop in enumerate(hops)]
    turns: list[list[Turn]] = [[] for _ in range(size)]
    for _, microbatch, piece in sorted(waves):
        one = staged[microbatch]
        phase = one.split.profiled.graph.ops[one.cut.pieces[piece].instructions[0]].phase
        turns[one.ranks[piece]].append(Turn((piece,), microbatch, "operators", phase))
    return turns

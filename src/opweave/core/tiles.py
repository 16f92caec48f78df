"""Chains of operators that run a tile of rows at a time, and the graph in which each tile is an operator.

    opening -+-> a, tile 0 -> b, tile 0 -+-> what needs all rows
             +-> a, tile 1 -> b, tile 1 -+

The opening makes the chain's buffers. Planners, the checker, the simulator and the timeline see only that graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError
from opweave.core.estimates import estimate_s
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.ordering import CycleError, topological_order
from opweave.core.timeline import Timeline
from opweave.core.topology import Lane

OPENING = -1
_OPENING_S = 1e-6


class RowOp(NamedTuple):
    """An operator that can compute any share of its rows alone, and neither rejects a batch nor writes to an input."""

    rows: int
    kernel: int  # The one that can.
    aligned: frozenset[int]  # The predecessors of which it needs only the same share.


@dataclass(frozen=True, slots=True)
class TiledChain:
    ops: tuple[int, ...]
    tiles: int
    at_once: int  # A later tile waits for an earlier one to end, so that each core has one in its cache.


Tiling = tuple[TiledChain, ...]


class TileTask(NamedTuple):
    op: int  # For an opening, the chain's first.
    chain: int = -1
    tile: int = 0  # Or OPENING.


def check_tiling(graph: Graph, row_ops: Mapping[int, RowOp], tiling: Tiling, kernels: Sequence[int]) -> None:
    for chain in tiling:
        if not chain.ops or list(chain.ops) != sorted(chain.ops) or min(chain.tiles, chain.at_once) < 1:
            raise InvalidPlanError("A chain of tiles is malformed.")
        for op in chain.ops:
            if op not in row_ops or kernels[op] != row_ops[op].kernel:
                raise InvalidPlanError(f"{graph.ops[op].name} cannot run in tiles.")
            for other in set(graph.predecessors[op]).intersection(chain.ops) - row_ops[op].aligned:
                raise InvalidPlanError(f"{graph.ops[op].name} needs all rows of {graph.ops[other].name}.")


class TiledGraph:
    """With no chains, `graph` is the whole one itself."""

    def __init__(self, whole: Graph, tiling: Tiling) -> None:
        self.whole, self.tiling = whole, tiling
        self._chain_of = {op: number for number, chain in enumerate(tiling) for op in chain.ops}
        self.tasks = self._tasks_in_order() if tiling else list(map(TileTask, range(len(whole.ops))))
        self._tiles: list[list[int]] = [[] for _ in whole.ops]  # By operator.
        self._openings: dict[int, int] = {}  # By chain.
        for number, task in enumerate(self.tasks):
            if task.tile == OPENING:
                self._openings[task.chain] = number
            else:
                self._tiles[task.op].append(number)
        self.graph = self._graph() if tiling else whole

    def buffer(self, whole: Buffer) -> Buffer:
        users = [tile for user in whole.users for tile in self._tiles[user]]
        if (chain := self._chain_of.get(whole.producer)) is None:
            return Buffer(whole.size_bytes, self._tiles[whole.producer][0], tuple(users), whole.kept)
        return Buffer(whole.size_bytes, self._openings[chain], (*self._tiles[whole.producer], *users), whole.kept)

    def tasks_of(self, ops: range) -> range:
        """No chain may cross either end."""
        numbers = [number for number, task in enumerate(self.tasks) if task.op in ops]
        return range(numbers[0], numbers[-1] + 1) if numbers else range(0)

    def costs(self, whole: Costs) -> Costs:
        def curve(task: TileTask) -> Mapping[int, float]:
            if task.chain < 0:
                return whole.curves[task.op]
            return {1: _OPENING_S if task.tile == OPENING else whole.at(1)[task.op] / self.tiling[task.chain].tiles}

        return replace(whole, curves=tuple(map(curve, self.tasks)))

    def whole_durations_s(self, durations_s: Sequence[float] | Floats, cores: int) -> Floats:
        """As if each tiled operator had run at once, on every core."""
        shares = [1 if task.chain < 0 else 1 / cores for task in self.tasks]
        return np.bincount([task.op for task in self.tasks], np.multiply(durations_s, shares))  # type: ignore[return-value]

    def whole_timeline(self, timeline: Timeline, every_core: Lane) -> Timeline:
        start_s = [timeline.start_s[tiles[0]] for tiles in self._tiles]
        end_s = (start_s + self.whole_durations_s(timeline.durations_s, len(every_core))).tolist()
        lanes = [
            every_core if op in self._chain_of else timeline.lanes[tiles[0]] for op, tiles in enumerate(self._tiles)
        ]
        return Timeline(start_s, end_s, lanes)

    def _tasks_in_order(self) -> list[TileTask]:
        """A chain stands where its last operator did. The others wait for it if they must, but keep their order."""
        count = len(self.whole.ops)
        if len(self._chain_of) < sum(len(chain.ops) for chain in self.tiling):
            raise InvalidPlanError("An operator is in two chains of tiles.")
        stands_at = [self.tiling[self._chain_of[op]].ops[-1] if op in self._chain_of else op for op in range(count)]
        needs: list[set[int]] = [set() for _ in range(count)]
        for op, predecessors in enumerate(self.whole.predecessors):
            needs[stands_at[op]].update(stands_at[other] for other in predecessors if stands_at[other] != stands_at[op])
        for earlier, later in pairwise(op for op in range(count) if op not in self._chain_of):
            needs[later].add(earlier)  # Their order decides what has run when one of them fails.
        try:
            order = topological_order(needs)
        except CycleError:
            raise InvalidPlanError("A chain of tiles waits for an operator that waits for it.") from None
        tasks = []
        for op in order:
            if (number := self._chain_of.get(op)) is None:
                tasks.append(TileTask(op))
            elif stands_at[op] == op:
                chain = self.tiling[number]
                tasks.append(TileTask(chain.ops[0], number, OPENING))
                tasks += [TileTask(own, number, tile) for tile, own in product(range(chain.tiles), chain.ops)]
        return tasks

    def _graph(self) -> Graph:
        def last_tile(op: int | None) -> int | None:
            return None if op is None else self._tiles[op][-1]

        whole = self.whole
        weights = [
            replace(own, first_use=last_tile(own.first_use), gradient=last_tile(own.gradient)) for own in whole.weights
        ]
        ops, buffers = tuple(map(self._op_for, self.tasks)), tuple(map(self.buffer, whole.buffers))
        return replace(whole, ops=ops, buffers=buffers, weights=tuple(weights))

    def _op_for(self, task: TileTask) -> Op:
        def needed(others: Sequence[int]) -> tuple[int, ...]:
            in_chain = [other for other in others if self._chain_of.get(other) == task.chain]
            outside = [tile for other in others if other not in in_chain for tile in self._tiles[other]]
            return *outside, *(self._tiles[other][task.tile] for other in in_chain)

        op = self.whole.ops[task.op]
        if task.chain < 0:
            return replace(op, inputs=needed(op.inputs), after=needed(op.after))
        if task.tile == OPENING:  # It waits for the first operator's operands, so its memory is not taken early.
            operands = needed((*op.inputs, *op.after))
            return Op(f"{op.name}/tiles", "tiles", op.phase, after=operands, layer=op.layer, estimate_s=estimate_s())
        chain, after = self.tiling[task.chain], [*needed(op.after), self._openings[task.chain]]
        if task.tile >= chain.at_once and task.op == chain.ops[0]:
            after.append(self._tiles[chain.ops[-1]][task.tile - chain.at_once])
        return replace(
            op,
            name=f"{op.name}[{task.tile}]",
            inputs=needed(op.inputs),
            after=tuple(after),
            output_bytes=op.output_bytes // chain.tiles,
            estimate_s=op.estimate_s / chain.tiles,
        )

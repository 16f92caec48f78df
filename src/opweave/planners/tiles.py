"""Split chains of operators by rows, so that a core takes its tile through a whole chain with no barrier.

In program order, an operator joins the open chain unless it needs all rows of something that the chain makes. Weight
gradients and updates stay outside, and the critical path's planner fills the gaps with them. One tiling has a tile
for each core; another has tiles that fit a core's cache. O(E + V), and then the planner's cost.
Weakness: each tile packs a product's weights again, and a tiled product has only one kernel to choose from.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.tiles import RowOp, TiledChain, TiledGraph, Tiling
from opweave.planners.critical_path import Style, plan_critical_path
from opweave.planners.problem import Problem
from opweave.simulator.simulate import simulate

_FEWEST_ROWS_IN_A_TILE = 4
_CACHE_BYTES, _BUFFERS_IN_CACHE = 1 << 20, 3
_ROWS_WORTH_PACKING = 128
# A backward chain holds all its gradients at once, where eager frees each after its use.
_HELD_SHARE, _HELD_BYTES = 0.1, 1 << 20
_STYLES = (Style(price=0.1, cover=2), Style(price=0.0, cover=1e6, prompt_updates=False))


def tiled_plans(problem: Problem, row_ops: Mapping[int, RowOp]) -> Iterator[tuple[float, Tiling, Plan]]:
    """Each with its simulated makespan. The plan is for the tiled graph."""
    graph, cores = problem.graph, len(problem.topology.cores)
    chains = [(ops, rows) for ops, rows in chains_of_rows(graph, row_ops, cores) if len(ops) > 1]
    by_core = tuple(TiledChain(ops, cores, cores) for ops, _ in chains)
    by_cache = tuple(
        TiledChain(ops, cores * _tiles_for_each_core(graph, ops, rows // cores, cores), cores) for ops, rows in chains
    )
    for tiling in dict.fromkeys([by_core, by_cache]):
        tiled = TiledGraph(graph, tiling)
        if not tiling or tiled.graph.ordinary_peak_bytes > problem.memory_limit_bytes:
            continue
        own = replace(problem, graph=tiled.graph, costs=tiled.costs(problem.costs))
        plans = [replace(plan_critical_path(own, style), made_by="tiles") for style in _STYLES]
        seconds = [simulate(own.graph, own.costs, plan, own.topology).makespan_s for plan in plans]
        yield min(seconds), tiling, plans[seconds.index(min(seconds))]


def chains_of_rows(graph: Graph, row_ops: Mapping[int, RowOp], cores: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each with the rows that all its operators' rows are a multiple of."""
    fewest_rows, most_bytes = _FEWEST_ROWS_IN_A_TILE * cores, _HELD_SHARE * graph.ordinary_peak_bytes + _HELD_BYTES
    members: dict[int, None] = {}
    behind: set[int] = set()  # Outside the chain: the first that waits for it, and all later ones.
    rows = held_bytes = 0
    for number, (op, predecessors) in enumerate(zip(graph.ops, graph.predecessors, strict=True)):
        own = row_ops.get(number) if op.phase in ("forward", "input_grad") else None
        if own is None or own.rows < fewest_rows:
            if behind or any(other in members for other in predecessors):
                behind.add(number)
            continue
        own_bytes = 0 if op.phase == "forward" else op.output_bytes
        needs_all_rows = any(
            other in behind or (other in members and other not in own.aligned) for other in predecessors
        )
        if needs_all_rows or math.gcd(rows, own.rows) < fewest_rows or held_bytes + own_bytes > most_bytes:
            yield tuple(members), rows
            members, behind = {}, set()
            rows = held_bytes = 0
        members[number] = None
        rows, held_bytes = math.gcd(rows, own.rows), held_bytes + own_bytes
    yield tuple(members), rows


def _tiles_for_each_core(graph: Graph, ops: tuple[int, ...], rows_for_each_core: int, cores: int) -> int:
    in_use_bytes = _BUFFERS_IN_CACHE * max(graph.ops[op].output_bytes for op in ops) / cores
    return max(min(math.ceil(in_use_bytes / _CACHE_BYTES), rows_for_each_core // _ROWS_WORTH_PACKING), 1)

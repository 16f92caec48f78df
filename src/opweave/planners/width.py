"""The width guideline (Wang et al., 2021): as many equal pools as the forward graph is wide.

Average width is heavy operators / the most heavy operators on one path. Pools are its floor, clamped
to the cores; a free pool takes the ready operator that is first in program order. O(E + V log V).
It ignores costs and the backward pass, and a transformer's three embeddings make it three wide.
"""

import re

from opweave.core.graph import Graph
from opweave.core.plan import Plan
from opweave.core.topology import Lane, Topology
from opweave.planners.board import Board
from opweave.planners.problem import Problem

GUIDELINE = "width guideline"

# As PyTorch, TensorFlow and ONNX name them, without case or underscores. Readers call a gather on a weight "embedding".
_CONVOLUTIONS = re.compile(
    r"(fused|qlinear|depthwise|mkldnn|cudnn)?conv(olution|integer)?(transpose)?([123]d)?(native|backpropinput)?"
)
_PRODUCTS = re.compile(
    r"(add|b|badd|addb)?m[mv]|(fused|batch|qlinear)?matmul(v[23]|integer)?|gemm|linear|dense|einsum"
    r"|mkldnnrnnlayer|(block)?(lstm|gru|rnn)(v2)?"
)
_LOOKUPS = re.compile(r"embedding(bag(forwardonly)?|lookup)?")


def average_width(graph: Graph) -> float:
    forward_types = [op.type if op.phase == "forward" else "" for op in graph.ops]
    parts = {name: name.lower().rpartition("::")[2].replace("_", "").split("+") for name in set(forward_types)}
    convolutions, products, lookups = (
        {name for name, own in parts.items() if any(map(pattern.fullmatch, own))}
        for pattern in (_CONVOLUTIONS, _PRODUCTS, _LOOKUPS)
    )
    heavy_types = convolutions | (lookups or products)
    depth: list[int] = []
    for op, op_type in zip(graph.ops, forward_types, strict=True):
        before = max((depth[source] for source in op.inputs), default=0)
        if op_type in lookups and "+" in op_type:  # It waits for what it adds the rows to, but the lookup would not.
            depth.append(max(before, 1))
        else:
            depth.append(before + (op_type in heavy_types))
    heavy = sum(op_type in heavy_types for op_type in forward_types)
    return heavy / max(depth) if heavy else 1.0


def pools_for(width: float, cores: int) -> int:
    return max(min(int(width), cores), 1)


def recommendations(width: float | None, cores: int, sockets: int) -> dict[str, tuple[int, int]]:
    """Pools, and threads in each, by who recommends them."""
    vendors = {"Intel's advice": (sockets, max(cores // sockets, 1)), "TensorFlow's advice": (sockets, cores)}
    return vendors if width is None else {GUIDELINE: (pools := pools_for(width, cores), cores // pools), **vendors}


def plan_width(problem: Problem) -> Plan:
    cores = len(problem.topology.cores)
    return plan_pools(problem, pools_for(average_width(problem.graph), cores), "width")


def plan_pools(problem: Problem, count: int, made_by: str) -> Plan:
    pools = _pools(problem.topology, count)
    seconds = problem.costs.at(len(pools[0]))
    board = Board(problem, range(len(seconds)), pools)
    while not board.done:
        for pool in pools:
            if board.is_idle(pool):
                if (op := board.take()) is None:
                    break
                board.start(op, pool, seconds[op] / problem.topology.speed(pool))
        board.advance()
    return board.plan(made_by)


def _pools(topology: Topology, count: int) -> list[Lane]:
    """Cut the pools from within nodes; only if too few fit there may one span two."""
    size = len(topology.cores) // count

    def cut(cores: Lane) -> list[Lane]:
        return [cores[first : first + size] for first in range(0, len(cores) - size + 1, size)]

    within_nodes = [pool for group in topology.groups for pool in cut(group)]
    return (within_nodes if len(within_nodes) >= count else cut(topology.whole))[:count]

"""What every CPU planner is given."""

from dataclasses import dataclass

from opweave.core.costs import Costs
from opweave.core.graph import Graph
from opweave.core.topology import Topology


@dataclass(frozen=True)
class Problem:
    graph: Graph
    costs: Costs
    topology: Topology
    memory_limit_bytes: int  # At least the graph's ordinary peak.

"""Topological sorting. Nodes are numbers, and `needs[node]` lists the nodes that must come before it."""

from collections.abc import Collection, Sequence
from heapq import heapify, heappop, heappush

Needs = Sequence[Collection[int]]


class CycleError(Exception):
    def __init__(self, cycle: list[int]) -> None:
        super().__init__(cycle)
        self.cycle = cycle  # Each node is needed by the next, and the last by the first.


def topological_order(needs: Needs, priorities: Sequence[int] | None = None) -> list[int]:
    """Of the nodes whose needs are met, take the one with the lowest priority value (Kahn's algorithm).

    Ties go to the lower number, so without priorities a sorted graph keeps its order. O(E + V log V).
    """
    count = len(needs)
    followers: list[list[int]] = [[] for _ in needs]
    for node, needed in enumerate(needs):
        for earlier in needed:
            followers[earlier].append(node)
    if priorities is None:
        priorities = [0] * count
    unmet = [len(needed) for needed in needs]
    ready = [(priorities[node], node) for node in range(count) if not unmet[node]]
    heapify(ready)
    order = []
    while ready:
        _, node = heappop(ready)
        order.append(node)
        for later in followers[node]:
            unmet[later] -= 1
            if not unmet[later]:
                heappush(ready, (priorities[later], later))
    if len(order) < count:
        depth_first_order(needs)  # Raises, and names the cycle.
    return order


def depth_first_order(needs: Needs, skip_cycles: bool = False) -> list[int]:
    """Take the nodes by number, and put whatever one still needs directly before it. O(E + V).

    With `skip_cycles`, an edge that closes a cycle is ignored, and is then the only kind that points forward.
    """
    done: dict[int, None] = {}  # An ordered set.
    for root in range(len(needs)):
        path = {root: iter(needs[root])}  # A stack that also answers "is it on the path?".
        while path:
            node = next(reversed(path))
            needed = next((other for other in path[node] if other not in done), None)
            if needed is None:
                path.popitem()
                done[node] = None
            elif needed not in path:
                path[needed] = iter(needs[needed])
            elif not skip_cycles:
                nodes = list(path)
                raise CycleError([needed, *reversed(nodes[nodes.index(needed) + 1 :])])
    return list(done)


def positions_in(order: Sequence[int]) -> list[int]:
    """By node: its place in the order."""
    positions = [0] * len(order)
    for place, node in enumerate(order):
        positions[node] = place
    return positions

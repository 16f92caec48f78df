"""Spreads weights over servers, and orders a worker's pulls (TIC and TAC after Hashemi et al., 2019).

    arrival   the model's own order, in which a worker would ask for them
    tic       by the fewest pulls that any operator needs among those that need this one and another
    tac       with measured times: first what frees much work for little waiting (Johnson's rule), then as tic
    reverse   last needed first; the worst case, for comparison
    auto      of tic, tac and the order of first use, the one that ends the forward pass soonest

Ties go to the earlier first use. Operators that need the same weights count as one, so with S such sets and R weights
tic is O(S R) and tac O(S R^2). Both see only the forward pass, and one link.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweave.core.arrays import Flags, Floats
from opweave.core.graph import Graph, Weight

MOST_PIECES = 16  # Of each pass. More would overlap little better, and each costs a call of the executor.
_ALWAYS_LARGE_BYTES = 2**20
_MOST_FOR_TAC = 1500


class Part(NamedTuple):
    """A stretch of one weight's elements. It travels as one message."""

    weight: int
    server: int
    start: int
    stop: int


def spread_weights(
    elements: Sequence[int], item_bytes: Sequence[int], servers: int, may_split: Sequence[bool]
) -> list[Part]:
    """A large weight is split evenly over all servers. Any other goes to the server that holds the fewest bytes."""
    sizes = [count * size for count, size in zip(elements, item_bytes, strict=True)]
    large_bytes, held, parts = min(_ALWAYS_LARGE_BYTES, sum(sizes) / (16 * servers)), [0] * servers, []
    for weight, (count, size_bytes) in enumerate(zip(elements, sizes, strict=True)):
        ways = min(servers, count) if may_split[weight] and size_bytes > large_bytes else min(1, count)
        for way, server in enumerate(sorted(range(servers), key=held.__getitem__)[:ways]):
            parts.append(Part(weight, server, count * way // ways, count * (way + 1) // ways))
            held[server] += (parts[-1].stop - parts[-1].start) * item_bytes[weight]
    return parts


def pull_order(
    name: str, graph: Graph, seconds: Sequence[float], weights: Sequence[Weight], bytes_per_s: float
) -> list[int]:
    if name == "arrival":
        return list(range(len(weights)))
    uses = [len(graph.ops) if weight.first_use is None else weight.first_use for weight in weights]
    by_use = sorted(range(len(weights)), key=uses.__getitem__)
    if name == "reverse":
        return by_use[::-1]
    pull_s = np.array([weights[number].size_bytes for number in by_use], float) / min(bytes_per_s, 1e15)
    needs, work_s = _sets(graph, seconds, [weights[number] for number in by_use])
    if name != "auto":
        return [by_use[position] for position in (_tic(needs) if name == "tic" else _tac(needs, work_s, pull_s))]
    orders = [list(range(len(weights))), _tic(needs)]
    orders += [_tac(needs, work_s, pull_s)] if len(weights) <= _MOST_FOR_TAC else []
    best = min(orders, key=lambda order: _forward_s(order, needs, work_s, pull_s))
    return [by_use[position] for position in best]


def forward_pieces(
    graph: Graph, seconds: Sequence[float], weights: Sequence[Weight], order: Sequence[int], most: int = MOST_PIECES
) -> list[tuple[int, list[int]]]:
    """The forward pass in groups of operators, each with how many of the pulls it needs.

    An operator runs as soon as its weights are there. Groups are alike in a blend of bytes and computing time.
    """
    needed = [0] * sum(op.phase == "forward" for op in graph.ops)
    for count, number in enumerate(order, 1):
        if (use := weights[number].first_use) is not None and use < len(needed):
            needed[use] = count
    for op in range(len(needed)):
        needed[op] = max([needed[op], *(needed[earlier] for earlier in graph.predecessors[op])])
    sizes = np.array([0, *(weights[number].size_bytes for number in order)], float)
    times = np.bincount(np.array(needed, np.int64), seconds[: len(needed)], len(sizes))
    progress = np.cumsum(sizes / (sizes.sum() or 1) + times / (times.sum() or 1)) * most / 2
    borders = sorted({int(progress[count] * (1 - 1e-9)): count for count in sorted(set(needed))}.values())
    groups: list[list[int]] = [[] for _ in borders]
    for op, count in enumerate(needed):
        groups[bisect_left(borders, count)].append(op)
    return list(zip(borders, groups, strict=True))


def _sets(graph: Graph, seconds: Sequence[float], weights: Sequence[Weight]) -> tuple[Flags, Floats]:
    """The distinct sets of weights that forward operators depend on, as rows; and the work that waits for each."""
    masks = [0] * sum(op.phase == "forward" for op in graph.ops)
    for number, weight in enumerate(weights):
        if weight.first_use is not None and weight.first_use < len(masks):
            masks[weight.first_use] |= 1 << number
    work_s = {0: 0.0}
    for op in range(len(masks)):
        for earlier in graph.predecessors[op]:
            masks[op] |= masks[earlier]
        work_s[masks[op]] = work_s.get(masks[op], 0.0) + seconds[op]
    packed = b"".join(mask.to_bytes(len(weights) // 8 + 1, "little") for mask in work_s)
    rows = np.unpackbits(np.frombuffer(packed, np.uint8).reshape(len(work_s), -1), axis=1, bitorder="little")
    return rows[:, : len(weights)].astype(bool), np.array(list(work_s.values()))


def _tic(needs: Flags) -> list[int]:
    counts = needs.sum(axis=1, keepdims=True)
    least = np.where(needs & (counts > 1), counts, needs.shape[1] + 1).min(axis=0)
    return list(np.argsort(least, kind="stable").tolist())


def _tac(needs: Flags, work_s: Floats, pull_s: Floats) -> list[int]:
    waiting, left, order = needs.copy(), list(range(len(pull_s))), list[int]()
    counts, waits_s = needs.sum(axis=1), needs @ pull_s
    while left:
        alone = np.flatnonzero(counts == 1)
        freed_s = np.bincount(waiting[alone].argmax(axis=1), work_s[alone], len(pull_s))
        if freeing := np.flatnonzero(freed_s).tolist():
            best = freeing[0]
            for other in freeing[1:]:
                if min(freed_s[best], pull_s[other]) < min(freed_s[other], pull_s[best]):
                    best = other
        elif counts.any():
            best = int(waiting[np.where(counts > 0, waits_s, np.inf).argmin()].argmax())
        else:
            return order + left
        counts, waits_s = counts - waiting[:, best], waits_s - waiting[:, best] * pull_s[best]
        waiting[:, best] = False
        order.append(best)
        left.remove(best)
    return order


def _forward_s(order: list[int], needs: Flags, work_s: Floats, pull_s: Floats) -> float:
    """The latest of: an arrival, plus all work that waits for it or a later one."""
    arrival_s = np.empty(len(order))
    arrival_s[order] = np.cumsum(pull_s[order])
    ready_s = (needs * arrival_s).max(axis=1, initial=0.0)
    latest_first = np.argsort(-ready_s)
    return round(float((ready_s[latest_first] + np.cumsum(work_s[latest_first])).max()), 12)

"""Orders weight gradients and all-reduces (after Oh et al., 2022).

Gradients are grouped into buckets. A bucket's operators run when its turn comes, so the order of buckets is also the
order of weight gradients; input gradients run as they are needed.

    in-order          last layer ... first layer
    reverse-first-k   last layer ... k+1, then 1 ... k: what the next forward pass needs first is sent first
    auto              any buckets may join that second part, so that the link also works during the next forward pass

We search k over bucket borders rather than layers. Each candidate's actions are simulated over three steps;
those over the memory limit are dropped. Ties go to fewer changes.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opweave.core.cluster import Link
from opweave.core.graph import Graph, Weight
from opweave.core.memory import peak_live_bytes
from opweave.core.picture import Picture
from opweave.planners.replica_plan import Overheads, ReplicaActions
from opweave.simulator.ranks import TaskRow, period_s, rows_of, simulate_rows

DATA_PARALLEL_SCHEDULES = ("auto", "in-order", "reverse-first-k")
_BUCKET_COUNTS = (1, 2, 4, 8, 16, 24)
_FIRST_BUCKET_BYTES, _MOST_FIRST_BUCKETS = 2**23, 32
_STEPS = 3


@dataclass(frozen=True)
class BucketPlan:
    buckets: tuple[tuple[int, ...], ...]  # Weights by their number, in the order of sending.
    computed: tuple[int, ...]  # The order in which the buckets' gradients are computed.
    reordered: int = 0  # How many weights go out of order.
    step_s: float | None = field(default=None, compare=False)  # Simulated.


@dataclass(frozen=True)
class ExchangeProblem:
    graph: Graph
    seconds: Sequence[float]
    weights: Sequence[Weight]
    all_reduce: Link
    host: Link  # What an all-reduce takes from computing.
    memory_limit_bytes: float
    deferred: bool
    overheads: Overheads = field(default_factory=Overheads)
    shards: int = 0  # Of the optimizer, if it is sharded.


def first_exchange(weights: Sequence[Weight]) -> BucketPlan:
    """Before anything is measured: the reverse of the model's own order."""
    count = min(sum(weight.size_bytes for weight in weights) // _FIRST_BUCKET_BYTES + 1, _MOST_FIRST_BUCKETS)
    order = range(len(weights) - 1, -1, -1)
    buckets = _buckets(weights, order, [weights[number].size_bytes for number in order], count)
    return BucketPlan(buckets, tuple(range(len(buckets))))


def ranked_exchanges(problem: ExchangeProblem, schedule: str) -> list[BucketPlan]:
    """The best for each bucket size, best first. With `auto`, the best in-order one is always among the first three."""
    found = [_best_for(problem, buckets, schedule) for buckets in _cuts(problem)]
    best, plain = (sorted(column, key=_step_s) for column in zip(*found, strict=True))
    if schedule == "auto":
        best.insert(2, plain[0])
    return list(dict.fromkeys(best))


def forward_groups(
    graph: Graph, weights: Sequence[Weight], exchange: BucketPlan, deferred: bool
) -> list[tuple[int, range]]:
    """Stretches of the forward pass, each with how many buckets must have been applied before it."""
    end = sum(op.phase == "forward" for op in graph.ops)
    if not deferred:
        return [(len(exchange.buckets), range(end))]
    uses = sorted(
        (use, position + 1)
        for position, bucket in enumerate(exchange.buckets)
        for number in bucket
        if (use := weights[number].first_use) is not None and use < end
    )
    starts = {0: 0}
    for op, needed in uses:
        if needed > max(starts.values()):
            starts[op] = needed
    return [
        (needed, range(op, stop)) for (op, needed), stop in zip(starts.items(), [*list(starts)[1:], end], strict=True)
    ]


def backward_groups(graph: Graph, weights: Sequence[Weight], exchange: BucketPlan) -> list[list[int]]:
    """For each bucket in `exchange.computed`, what it needs that has not run; then whatever is left."""
    done = [op.phase == "forward" for op in graph.ops]
    groups = []
    for position in exchange.computed:
        group = []
        wanted = [op for number in exchange.buckets[position] if (op := weights[number].gradient) is not None]
        while wanted:
            if not done[op := wanted.pop()]:
                done[op] = True
                group.append(op)
                wanted += graph.predecessors[op]
        groups.append(sorted(group))
    return [*groups, [op for op, ran in enumerate(done) if not ran]]


def _step_s(exchange: BucketPlan) -> float:
    return float("inf") if exchange.step_s is None else exchange.step_s


def gradient_buckets(
    graph: Graph, seconds: Sequence[float], weights: Sequence[Weight], count: int
) -> tuple[tuple[int, ...], ...]:
    """Buckets are alike in a blend of bytes and computing time, since first layers often have few bytes."""
    ready = [-1 if weight.gradient is None else weight.gradient for weight in weights]
    order = sorted(range(len(weights)), key=ready.__getitem__)
    backward_s = np.cumsum([0.0 if op.phase == "forward" else s for op, s in zip(graph.ops, seconds, strict=True)])
    times = np.diff([0.0, *(backward_s[max(ready[number], 0)] for number in order)])
    sizes = np.array([weights[number].size_bytes for number in order], float)
    shares = (2 * sizes / (sizes.sum() or 1) + times / (times.sum() or 1)).tolist()
    return _buckets(weights, order, shares, count)


def _cuts(problem: ExchangeProblem) -> list[tuple[tuple[int, ...], ...]]:
    cuts = (gradient_buckets(problem.graph, problem.seconds, problem.weights, count) for count in _BUCKET_COUNTS)
    return list(dict.fromkeys(cuts))


def _buckets(
    weights: Sequence[Weight], order: Iterable[int], shares: Sequence[float], count: int
) -> tuple[tuple[int, ...], ...]:
    full = sum(shares) / count * (1 + 1e-9)
    filled, run = 0.0, 0
    buckets: dict[Hashable, list[int]] = {}
    for number, share in zip(order, shares, strict=True):
        if filled and filled + share / 2 > full:
            filled, run = 0.0, run + 1
        filled += share
        buckets.setdefault((run, weights[number].kind), []).append(number)
    return tuple(map(tuple, buckets.values()))


def _best_for(
    problem: ExchangeProblem, buckets: tuple[tuple[int, ...], ...], schedule: str
) -> tuple[BucketPlan, BucketPlan]:
    """The best exchange of these buckets, and the one in order."""
    count, best_late = len(buckets), frozenset[int]()
    best = plain = _evaluated(problem, buckets, best_late)
    changes: list[frozenset[int]] = []
    if schedule != "in-order":
        changes = [frozenset(range(first, count)) for first in range(count - 2, -1, -1)]
    flips: list[int] = []
    if schedule == "auto" and count > 1:
        flips = [*range(count)] * 2
    while changes or flips:
        late = changes.pop(0) if changes else best_late ^ {flips.pop(0)}
        if _step_s(exchange := _evaluated(problem, buckets, late)) < _step_s(best) * 0.999:
            best, best_late = exchange, late
    return best, plain


def _evaluated(problem: ExchangeProblem, buckets: tuple[tuple[int, ...], ...], late: frozenset[int]) -> BucketPlan:
    def first_use(position: int) -> float:
        uses = (problem.weights[number].first_use for number in buckets[position])
        return min((use for use in uses if use is not None), default=float("inf"))

    early = [position for position in range(len(buckets)) if position not in late]
    order = early + sorted(late, key=first_use)
    exchange = BucketPlan(tuple(buckets[position] for position in order), (), sum(len(buckets[one]) for one in late))
    # Short of memory, a bucket that only waits for the link is still computed in its usual turn.
    usual = sorted(range(len(order)), key=lambda sent: min(order[sent], early[-1] + 1 if early else 0))
    for computed in dict.fromkeys([tuple(range(len(order))), tuple(usual)]):
        exchange = replace(exchange, computed=computed)
        groups = backward_groups(problem.graph, problem.weights, exchange)
        if not late or _peak_bytes(problem.graph, groups) <= problem.memory_limit_bytes:
            return replace(exchange, step_s=_period_s(problem, exchange, groups))
    return exchange


def _peak_bytes(graph: Graph, groups: list[list[int]]) -> int:
    order = [number for number, op in enumerate(graph.ops) if op.phase == "forward"]
    for group in groups:
        order += group
    return peak_live_bytes(graph.memory_changes(order), graph.resident_bytes)


def actions_for(
    exchange: BucketPlan, weights: Sequence[Weight], deferred: bool, shards: int = 0, overheads: Overheads | None = None
) -> ReplicaActions:
    sizes_bytes = [[weights[number].size_bytes for number in bucket] for bucket in exchange.buckets]
    return ReplicaActions(sizes_bytes, deferred, shards, overheads or Overheads())


def rows_of_steps(
    problem: ExchangeProblem, exchange: BucketPlan, groups: list[list[int]], steps: int
) -> tuple[list[TaskRow], list[int]]:
    """Also returns each step's last transfer."""
    actions = actions_for(exchange, problem.weights, problem.deferred, problem.shards, problem.overheads)
    forward = forward_groups(problem.graph, problem.weights, exchange, problem.deferred)
    rows = rows_of(actions.calls(steps, forward, exchange.computed, groups), problem.all_reduce, problem.host)
    transfers = [number for number, row in enumerate(rows) if row.lane]
    per_step = len(transfers) // steps
    return rows, transfers[per_step - 1 :: per_step]


def _period_s(problem: ExchangeProblem, exchange: BucketPlan, groups: list[list[int]]) -> float:
    rows, ends = rows_of_steps(problem, exchange, groups, _STEPS)
    return period_s(rows, problem.seconds, ends)


def exchange_picture(problem: ExchangeProblem, exchange: BucketPlan) -> Picture:
    """Two steps, since deferred updates reach into the next."""
    rows, _ = rows_of_steps(problem, exchange, backward_groups(problem.graph, problem.weights, exchange), 2)
    return simulate_rows(rows, problem.seconds, ("each rank", "its link"))

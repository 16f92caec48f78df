"""Orders weight gradients and all-reduces (after Oh et al., 2022).

Gradients are grouped into buckets. A bucket's operators run when its turn comes, so the order of buckets is also the
order of weight gradients; input gradients run as they are needed.

    in-order          last layer ... first layer
    reverse-first-k   last layer ... k+1, then 1 ... k: what the next forward pass needs first is sent first
    auto              any buckets may join that second part, so that the link also works during the next forward pass

We search k over bucket borders rather than layers. Each candidate is simulated over three steps, on one device that
computes and one that stands for the link; those over the memory limit are dropped. Ties go to fewer changes.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from opweave.core.check import check_placement
from opweave.core.cluster import Cluster, Link
from opweave.core.costs import Costs
from opweave.core.graph import Graph, Weight
from opweave.core.memory import peak_live_bytes
from opweave.core.picture import Picture, op_of_task
from opweave.core.plan import Plan
from opweave.simulator.devices import run_in_order

DATA_PARALLEL_SCHEDULES = ("auto", "in-order", "reverse-first-k")
_BUCKET_COUNTS = (1, 2, 4, 8, 16, 24)
_FIRST_BUCKET_BYTES, _MOST_FIRST_BUCKETS = 2**23, 32
_STEPS = 3


@dataclass(frozen=True, slots=True)
class Overheads:
    """What the host does besides the graph's operators. The defaults are this runtime's, on a nominal core."""

    piece_s: float = 1e-4  # One call of the executor.
    pack_s_per_byte: float = 3 / 20e9
    update_s_per_byte: float = 10 / 20e9


class TaskRow(NamedTuple):
    """A task in a run of steps: on the rank, or an all-reduce."""

    name: str
    on_link: bool
    ops: Sequence[int]
    extra_s: float  # Beyond its operators.
    after: tuple[int, ...] = ()  # Rows. Each also follows the row before it on the rank, or on the link.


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


def forward_groups(graph: Graph, weights: Sequence[Weight], exchange: BucketPlan) -> list[tuple[int, range]]:
    """Stretches of the forward pass, each with how many buckets must have been applied before it."""
    end = sum(op.phase == "forward" for op in graph.ops)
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


def rows_of_steps(
    problem: ExchangeProblem, exchange: BucketPlan, groups: list[list[int]], steps: int
) -> tuple[list[TaskRow], list[int]]:
    """Also returns each step's last all-reduce. A step begins with a row named "call"."""
    sizes = [sum(problem.weights[number].size_bytes for number in bucket) for bucket in exchange.buckets]
    forward, overheads = forward_groups(problem.graph, problem.weights, exchange), problem.overheads
    rows: list[TaskRow] = []
    sent: list[int] = []
    applied, ends = 0, []

    def apply(count: int) -> int:
        for position in range(applied, min(count, len(sent))):
            rows.append(TaskRow("update", False, (), overheads.update_s_per_byte * sizes[position], (sent[position],)))
        return max(applied, count)

    for _ in range(steps):
        applied = apply(0 if problem.deferred else len(sizes))
        rows.append(TaskRow("call", False, (), 0.0))
        for needed, ops in forward if problem.deferred else [(len(sizes), range(forward[-1][1].stop))]:
            applied = apply(needed)
            rows.append(TaskRow("forward", False, ops, overheads.piece_s))
        apply(len(sizes))
        rows.append(TaskRow("loss", False, (), 0.0))
        sent, applied = [], 0
        ready = set()
        for position, group in zip(exchange.computed, groups, strict=False):
            rows.append(TaskRow("backward", False, group, overheads.piece_s))
            ready.add(position)
            while len(sent) in ready:
                size_bytes = sizes[len(sent)]
                rows.append(TaskRow("pack", False, (), overheads.pack_s_per_byte * size_bytes))
                sent.append(len(rows))
                rows.append(
                    TaskRow("all-reduce", True, (), problem.all_reduce.transfer_s(size_bytes), (len(rows) - 1,))
                )
                rows.append(TaskRow("receive", False, (), problem.host.transfer_s(size_bytes)))
        rows.append(TaskRow("backward", False, groups[-1], 0.0))
        ends.append(sent[-1])
    return rows, ends


def _period_s(problem: ExchangeProblem, exchange: BucketPlan, groups: list[list[int]]) -> float:
    rows, ends = rows_of_steps(problem, exchange, groups, _STEPS)
    end_s = _simulated(problem, rows).timeline.end_s
    return end_s[ends[-1]] - end_s[ends[-2]]


def exchange_picture(problem: ExchangeProblem, exchange: BucketPlan) -> Picture:
    """Two steps, since deferred updates reach into the next."""
    groups = backward_groups(problem.graph, problem.weights, exchange)
    return _simulated(problem, rows_of_steps(problem, exchange, groups, 2)[0])


def _simulated(problem: ExchangeProblem, rows: list[TaskRow]) -> Picture:
    graph = Graph(tuple(op_of_task(row.name, row.after) for row in rows))
    costs = Costs(seconds=tuple(row.extra_s + sum([problem.seconds[op] for op in row.ops]) for row in rows))
    plan = Plan.on_devices(np.arange(len(rows)), np.array([row.on_link for row in rows], np.int64), "exchange")
    cluster = Cluster.uniform(2)
    check_placement(graph, costs, plan, cluster)
    timeline = run_in_order(graph, np.array(costs.seconds), plan, cluster, may_compile=False)
    return Picture(graph, timeline, ("each rank", "its link"))

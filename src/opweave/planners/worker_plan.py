"""The actions of a parameter server's worker in one call, and of the servers for that worker.

    receive all weights   wait, wait  forward  wait  forward ...  loss   backward  send  backward  send ...

When each worker's turn comes is decided as they arrive, so a plan covers one worker. Its servers count as one rank.
"""

from collections.abc import Sequence

from opweave.core.graph import Graph, Weight
from opweave.core.rank_plan import Kind, RankAction, RankPlan
from opweave.planners.data_parallel import BucketPlan, backward_groups, gradient_buckets
from opweave.planners.parameter_server import MOST_PIECES, forward_pieces
from opweave.planners.replica_plan import BACKWARD, FORWARD, LOSS, UPDATE

PULL, PUSH = "pull", "push"
_WORKER, _SERVERS = range(2)


def pulls(order: Sequence[int], sizes_bytes: Sequence[int]) -> list[RankAction]:
    route = (_SERVERS, _WORKER)
    return [
        RankAction(Kind.RECEIVE, PULL, number, route, writes=(number,), size_bytes=sizes_bytes[number])
        for number in order
    ]


def plan_worker(
    graph: Graph, seconds: Sequence[float], weights: Sequence[Weight], order: Sequence[int], pieces: int = MOST_PIECES
) -> RankPlan:
    """The worker's list begins with `pulls`. A push has its weights for its subject."""
    forward = forward_pieces(graph, seconds, weights, order, pieces)
    buckets = gradient_buckets(graph, seconds, weights, pieces)
    backward = backward_groups(graph, weights, BucketPlan(buckets, tuple(range(len(buckets)))))
    receives = pulls(order, [weight.size_bytes for weight in weights])
    own, arrived = list(receives), 0
    for piece, (needed, ops) in enumerate(forward):
        own += [receive.wait() for receive in receives[arrived:needed]]
        arrived, members = needed, set(ops)
        reads = tuple(number for number, weight in enumerate(weights) if weight.first_use in members)
        own.append(RankAction(Kind.RUN, FORWARD, piece, reads=reads, ops=ops))
    own += [*(receive.wait() for receive in receives[arrived:]), RankAction(Kind.RUN, LOSS)]
    pushes = []
    for piece, bucket in enumerate(buckets):
        size_bytes = sum(weights[number].size_bytes for number in bucket)
        pushes.append(RankAction(Kind.SEND, PUSH, bucket, (_WORKER, _SERVERS), reads=(bucket,), size_bytes=size_bytes))
        own += [RankAction(Kind.RUN, BACKWARD, piece, writes=(bucket,), ops=backward[piece]), pushes[-1]]
    own += [RankAction(Kind.RUN, BACKWARD, len(buckets), ops=backward[-1]), *(push.wait() for push in pushes)]
    return RankPlan([own, _serving(receives, pushes)])


def _serving(receives: Sequence[RankAction], pushes: Sequence[RankAction]) -> list[RankAction]:
    """A worker's `Pull` and `Push` messages carry these orders to the servers."""
    actions = [receive._replace(kind=Kind.SEND, writes=()) for receive in receives]
    actions += [push._replace(kind=Kind.RECEIVE, reads=(), writes=push.reads) for push in pushes]
    for push in pushes:
        actions += [push.wait(), RankAction(Kind.RUN, UPDATE, push.subject, reads=push.reads)]
    return [*actions, *(receive.wait() for receive in receives)]

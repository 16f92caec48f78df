"""The actions of one rank under data parallelism. All ranks make the same transfers, in the same order.

    forward ... loss  backward  reduce 0  backward  reduce 1 ... | wait 0  update 0  wait 1  update 1 ...

With a sharded optimizer, a reduce leaves each rank its share, and a gather follows each update. If updates are
deferred, each bucket's tail moves into the next call, to just before the forward piece that reads its weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from opweave.core.rank_plan import Kind, RankAction, RankPlan

CALL, FORWARD, LOSS, BACKWARD, UPDATE = "call", "forward", "loss", "backward", "update"
ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER = "all-reduce", "reduce-scatter", "all-gather"
Forward = Sequence[tuple[int, Sequence[int]]]  # Each piece's operators, after how many arrivals it may start.


@dataclass(frozen=True, slots=True)
class Overheads:
    """What the host does besides the graph's operators. The defaults are this runtime's, on a nominal core."""

    piece_s: float = 1e-4  # One call of the executor.
    pack_s_per_byte: float = 3 / 20e9
    update_s_per_byte: float = 10 / 20e9
    weight_s: float = 5e-5  # Python's part for one tensor: its guards, gradient and update.
    message_s: float = 2e-4  # Starting a send or a receive.


class ReplicaActions:
    def __init__(self, buckets: Sequence[Sequence[int]], deferred: bool, shards: int, overheads: Overheads) -> None:
        """`buckets` has their weights' bytes, in the order of sending. `shards` is 0 without a sharded optimizer."""
        sizes_bytes = list(map(sum, buckets))
        self._sizes_bytes, self._deferred, self._piece_s = sizes_bytes, deferred, overheads.piece_s
        self._weights = tuple(("weights", bucket) for bucket in range(len(sizes_bytes)))
        self.reduces: list[RankAction] = []
        self.updates: list[list[RankAction]] = []  # By bucket: what follows the backward pass in the same call.
        self.tails: list[list[RankAction]] = []  # By bucket: what needs nothing more from other ranks.
        for bucket, size_bytes in enumerate(sizes_bytes):
            gradient, mean, share, weights = ((what, bucket) for what in ("gradient", "mean", "share", "weights"))
            sent_bytes = size_bytes // 2 if shards else size_bytes  # Each of the two is half of an all-reduce.
            reduce = RankAction(
                Kind.REDUCE, REDUCE_SCATTER if shards else ALL_REDUCE, bucket, reads=(gradient,), writes=(mean,)
            )
            self.reduces.append(reduce._replace(size_bytes=sent_bytes, seconds=overheads.pack_s_per_byte * size_bytes))
            update_s = overheads.update_s_per_byte * size_bytes / (shards or 1) + overheads.weight_s * len(
                buckets[bucket]
            )
            update = RankAction(Kind.RUN, UPDATE, bucket, reads=(mean,), frees=(mean,), seconds=update_s)
            if shards:
                gather = RankAction(
                    Kind.GATHER, ALL_GATHER, bucket, reads=(share,), writes=(weights,), size_bytes=sent_bytes
                )
                self.updates.append([reduce.wait((gradient,)), update._replace(writes=(share,)), gather])
                self.tails.append([gather.wait((share,))])
            else:
                self.tails.append([reduce.wait((gradient,)), update._replace(writes=(weights,))])

    def computing(
        self, forward: Forward, computed: Sequence[int], backward: Sequence[Sequence[int]], with_tails: bool
    ) -> list[RankAction]:
        """`backward` has the operators for each bucket in `computed`, and then the rest."""
        actions, arrived = [RankAction(Kind.RUN, CALL)], 0
        tails = self.tails if with_tails else []
        for piece, (needed, ops) in enumerate(forward):
            actions += chain.from_iterable(tails[arrived:needed])
            arrived = needed
            actions.append(
                RankAction(Kind.RUN, FORWARD, piece, reads=self._weights[:needed], ops=ops, seconds=self._piece_s)
            )
        actions += chain.from_iterable(tails[arrived:])
        actions.append(RankAction(Kind.RUN, LOSS, frees=self._weights))
        sent, ready = 0, set()
        for piece, bucket in enumerate(computed):
            run = RankAction(Kind.RUN, BACKWARD, piece, writes=(("gradient", bucket),), ops=backward[piece])
            actions.append(run._replace(seconds=self._piece_s))
            ready.add(bucket)
            while sent in ready:
                actions.append(self.reduces[sent])
                sent += 1
        return [*actions, RankAction(Kind.RUN, BACKWARD, len(computed), ops=backward[-1])]

    def updates_at_once(self) -> Iterator[RankAction]:
        """In the place of `updates`, when no share can be updated before all have arrived."""
        for column in zip(*self.updates, strict=True):
            yield from column

    def calls(
        self, count: int, forward: Forward, computed: Sequence[int], backward: Sequence[Sequence[int]]
    ) -> RankPlan:
        """That many in a row, and whatever the last has deferred."""
        actions: list[RankAction] = []
        for call in range(count):
            actions += self.computing(forward, computed, backward, with_tails=self._deferred and call > 0)
            actions += chain.from_iterable(self.updates)
            if not self._deferred or call == count - 1:
                actions += chain.from_iterable(self.tails)
        sizes_bytes = {("gradient", bucket): size for bucket, size in enumerate(self._sizes_bytes)}
        return RankPlan([actions], frozenset(self._weights), dict(sizes_bytes.items()))

"""`Pipeline(replicas=n)`: each rank averages its gradients with the ranks at its place in the other pipelines.

Buckets follow from who holds what, on which the pipelines agree, and not from their programs, which may differ.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from opweave.core.graph import Weight
from opweave.core.rank_check import check_rank_plan
from opweave.core.rank_plan import Kind, RankAction, RankPlan
from opweave.distributed.data_parallel.averaging import Averaging
from opweave.distributed.interpreter import Interpreter, Work
from opweave.planners.data_parallel import BucketPlan, first_exchange
from opweave.planners.replica_plan import ALL_REDUCE
from opweave.runtime.comm.collectives import Collectives


class StageBuckets:
    def __init__(self, alone: Sequence[torch.Tensor], shared: Sequence[torch.Tensor], rank: int) -> None:
        """The gradients of the parameters that this rank has `alone` are final as soon as it has made them."""
        self.parameters, self._rank = [*alone, *shared], rank
        self._early = _buckets_of(alone, first=0)
        buckets = (*self._early, *_buckets_of(shared, first=len(alone)))
        self.exchange = BucketPlan(buckets, tuple(range(len(buckets))))
        self.reduces = [RankAction(Kind.REDUCE, ALL_REDUCE, position, (rank,)) for position in range(len(buckets))]

    def with_reduces(self, plan: RankPlan, completed_at: Mapping[torch.Tensor, int]) -> list[RankAction]:
        """This rank's actions. A reduce follows the run that completes its bucket, and that run's sends."""
        ready_at = [max(completed_at.get(self.parameters[number], -1) for number in bucket) for bucket in self._early]
        actions, sent = [], 0
        for at, action in enumerate(plan.actions[self._rank]):
            while action.kind is not Kind.SEND and sent < len(ready_at) and ready_at[sent] < at:
                actions.append(self.reduces[sent])
                sent += 1
            actions.append(action)
        lists = list(plan.actions)
        lists[self._rank] = [*actions, *self.reduces[sent:], *(reduce.wait() for reduce in self.reduces)]
        check_rank_plan(replace(plan, actions=lists))
        return actions


class StageAveraging:
    """Of one update."""

    def __init__(self, collectives: Collectives, buckets: StageBuckets) -> None:
        self._buckets, self._averaging = buckets, Averaging(collectives, buckets.parameters, buckets.exchange)
        self.work: Work = {ALL_REDUCE: self._averaging.start_reduce}

    def finish(self, interpreter: Interpreter) -> None:
        """Afterwards each `.grad` is the mean."""
        reduces = self._buckets.reduces
        interpreter.perform(reduces[len(self._averaging.buckets) :], self.work)
        for reduce in reduces:
            interpreter.perform([reduce.wait()], self.work)
            self._averaging.update(reduce.subject)


def _buckets_of(parameters: Sequence[torch.Tensor], first: int) -> list[tuple[int, ...]]:
    weights = [Weight(parameter.nbytes, (parameter.dtype, parameter.device.type)) for parameter in parameters]
    buckets = first_exchange(weights).buckets if weights else ()
    return [tuple(first + number for number in bucket) for bucket in buckets]

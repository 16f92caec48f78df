"""Keeps several pipelines alike: in where their tensors are, in their gradients, and in their buffers."""

from collections.abc import Sequence
from itertools import compress
from weakref import WeakKeyDictionary

import torch

from opweave.core.rank_plan import RankAction
from opweave.distributed.interpreter import Interpreter, Work
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.distributed.pipeline.relay import RelayPlan
from opweave.distributed.pipeline.shards import Shards
from opweave.distributed.pipeline.stage_averaging import StageAveraging, StageBuckets
from opweave.distributed.trained_weights import TrainedWeights
from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.collectives import Collectives
from opweave.runtime.comm.peers import Peers


class PipelineReplicas:
    def __init__(self, peers: Peers, shards: Shards, place: int, trained: TrainedWeights, has_executor: bool) -> None:
        """`peers` are the ranks at this one's `place` in each pipeline."""
        self._peers, self._shards, self._place, self._trained = peers, shards, place, trained
        self._collectives = Collectives(peers, has_executor)
        self._stamp: object = None
        self._buckets = StageBuckets((), (), place)
        self._actions: WeakKeyDictionary[RelayPlan, tuple[object, list[RankAction]]] = WeakKeyDictionary()
        self._averaging: StageAveraging | None = None

    def any_has(self, flag: bool) -> bool:
        return self._peers.summed([flag])[0] > 0

    def needs_of_all(
        self, needed: dict[int, set[int]], written: set[int], trains: bool
    ) -> tuple[dict[int, set[int]], set[int]]:
        """Their models may take different paths, but all must hold each tensor at the same place."""
        if not self.any_has(self._shards.would_change(needed, written, trains)):
            return needed, written
        needed, written, by_replica = {}, set(), self._peers.gathered((needed, written))
        for own_needed, own_written in by_replica:
            written |= own_written
            for number, ranks in own_needed.items():
                needed.setdefault(number, set()).update(ranks)
        return needed, written

    def _buckets_for(self, parameters: Sequence[torch.Tensor]) -> StageBuckets:
        shards, alone, shared = self._shards, [], []
        for parameter in compress(parameters, self._trained.among(parameters)):
            if id(parameter) in shards.numbers:
                holders = shards.holders_of(shards.numbers[id(parameter)])
                if list(holders) == [self._place]:
                    alone.append(parameter)
                elif self._place in holders:
                    shared.append(parameter)
        if (stamp := (list(map(id, alone)), list(map(id, shared)))) != self._stamp:
            self._stamp, self._buckets = stamp, StageBuckets(alone, shared, self._place)
            self._actions.clear()
        return self._buckets

    def begin_update(
        self, parameters: Sequence[torch.Tensor], plan: RelayPlan, calls: Sequence[PendingCall]
    ) -> tuple[Sequence[RankAction], Work]:
        """For an update's last call: this rank's actions with the all-reduces among them, and the work of those."""
        if self._shards.has_stray_gradients:
            return plan.plan.actions[self._place], {}
        buckets = self._buckets_for(parameters)
        self._averaging = StageAveraging(self._collectives, buckets)
        completed_at = {
            calls[microbatch].inputs[position]: at for at, microbatch, position in plan.gradients(self._place)
        }
        stamp = list(map(id, completed_at))
        if plan not in self._actions or self._actions[plan][0] != stamp:
            self._actions[plan] = stamp, buckets.with_reduces(plan.plan, completed_at)
        return self._actions[plan][1], self._averaging.work

    def finish_update(self, parameters: Sequence[torch.Tensor], interpreter: Interpreter) -> None:
        """As under DDP, all go on with the first one's buffers."""
        averaging, self._averaging = self._averaging, None
        (averaging or StageAveraging(self._collectives, self._buckets_for(parameters))).finish(interpreter)
        shards = self._shards
        held = (tensor for number, tensor in enumerate(shards.tensors) if self._place in shards.holders_of(number))
        broadcast(self._peers, [tensor for tensor in held if not isinstance(tensor, torch.nn.Parameter)])

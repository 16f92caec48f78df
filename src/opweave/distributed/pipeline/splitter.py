"""Takes a step's captures to plans across the ranks of one pipeline: profile, arrange, cut, and add the messages."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import torch

from opweave.capture.record.recording import Capture
from opweave.core.cluster import Link
from opweave.core.errors import OpweaveError
from opweave.core.units import format_bytes
from opweave.distributed.pipeline.beside_weights import in_pieces, ranks_beside_weights, turns_in_waves
from opweave.distributed.pipeline.dry_profile import DryProfiles
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.distributed.pipeline.placing import Placing
from opweave.distributed.pipeline.relay import RelayPlan
from opweave.distributed.pipeline.shards import Shards
from opweave.distributed.pipeline.stages import StageArranger
from opweave.distributed.pipeline.staging import (
    Arranger,
    Machines,
    SplitProgram,
    Staged,
    on_one_rank,
    require_own_memory,
    require_reorderable,
)
from opweave.distributed.strategies import ModelParallel, Pipeline
from opweave.ir.program import Ref
from opweave.planners.pipeline.stages import MemoryLimitError
from opweave.rewrites.shared_weights import with_partial_gradients
from opweave.runtime.comm.bucket import SPARSE_REFUSED
from opweave.runtime.comm.links import measure_transfer
from opweave.runtime.comm.peers import Peers
from opweave.runtime.context import StepContext
from opweave.runtime.untimed import timing_may_decide

_MOST_PLANS, _MOST_TIGHTENINGS = 32, 4
_TYPICAL_TRANSFER_BYTES = 2**20


class Splitter:
    def __init__(
        self,
        strategy: Pipeline | ModelParallel,
        context: StepContext,
        shards: Shards,
        peers: Peers,
        replicas: Peers | None,
        saves_memory: bool,
    ) -> None:
        """`replicas` are the ranks at this one's place in all pipelines. It `saves_memory` even without a limit."""
        self._context, self._shards, self._peers = context, shards, peers
        self._is_pipeline = isinstance(strategy, Pipeline)
        self.profiles = DryProfiles(context, peers, shards.hollows)
        machines = Machines(peers, replicas, context.settings.memory_limit_bytes, saves_memory, self._measurements)
        self.arranger: Arranger = (
            StageArranger(strategy.schedule, machines)
            if isinstance(strategy, Pipeline)
            else Placing(strategy, machines)
        )
        self.plans: dict[tuple[Staged, ...], RelayPlan] = {}
        self.latest_plan: RelayPlan | None = None  # For training.

    @cached_property
    def _link(self) -> Link:
        if not timing_may_decide():
            return Link()
        return measure_transfer(self._peers, _TYPICAL_TRANSFER_BYTES)

    def _measurements(self) -> tuple[Link, tuple[float, ...]]:
        return self._link, self.profiles.speeds

    def prepare(
        self, capture: Capture, inputs: list[torch.Tensor], scratch: list[torch.Tensor] | None, microbatches: int
    ) -> SplitProgram:
        if capture.has_sparse_gradients:
            raise OpweaveError(f"The model {SPARSE_REFUSED}.")
        require_own_memory([tensor for tensor in inputs if not self._shards.is_absent(tensor)])
        program, parts = with_partial_gradients(capture)
        state = {position: tensor for position, tensor in enumerate(inputs) if id(tensor) in self._shards.numbers}
        require_reorderable(program, state, several=self._is_pipeline)
        trains = bool(capture.seeded)
        profiled = self.profiles.profiled(self.arranger.fitted(program, microbatches), scratch, trains)
        return SplitProgram(profiled, sum(type(output) is Ref for output in capture.outputs), parts, trains)

    def plan_for(self, calls: Sequence[PendingCall]) -> RelayPlan:
        staged = tuple(self._staged(call, len(calls)) for call in calls)
        trains = staged[0].split.trains
        if staged not in self.plans:
            if len(self.plans) == _MOST_PLANS:
                del self.plans[next(iter(self.plans))]
            self.plans[staged] = self._within_limit(staged)
        if trains:
            self.latest_plan = self.plans[staged]
        return self.plans[staged]

    def _within_limit(self, staged: Sequence[Staged]) -> RelayPlan:
        """Only the plan shows what its messages take. If it passes the limit, the order is planned with less room."""
        limit_bytes = self._context.settings.memory_limit_bytes or math.inf
        trains = staged[0].split.trains
        turns = self.arranger.turns(staged, 0) if trains else turns_in_waves(staged, self._peers.size)
        plan, spare_bytes = RelayPlan(staged, turns, self._link), 0.0
        with suppress(MemoryLimitError):
            for _ in range(_MOST_TIGHTENINGS if trains else 0):
                if (excess_bytes := max(plan.peaks_bytes) - limit_bytes) > 0:
                    spare_bytes = 2 * spare_bytes + excess_bytes
                    plan = RelayPlan(staged, self.arranger.turns(staged, spare_bytes), self._link)
        if (needed_bytes := max(plan.peaks_bytes)) > limit_bytes:
            self._context.warn_of_memory(
                f"With its messages, a rank needs about {format_bytes(needed_bytes)}: more than memory_limit."
            )
        return plan

    def _staged(self, call: PendingCall, microbatches: int) -> Staged:
        """An evaluation goes where the weights are, and so is arranged again when they have moved."""
        split: SplitProgram = call.prepared
        shards, profiled = self._shards, split.profiled
        if split.staged and (split.trains or split.arranged_for is shards.holders):
            return split.staged
        homes = {
            ref.buffer: home
            for ref, tensor in zip(profiled.program.inputs, call.inputs, strict=False)
            if id(tensor) in shards.numbers and (home := shards.home_of(shards.numbers[id(tensor)]))
        }
        if split.trains:
            arrangement = self.arranger.arrange(profiled, microbatches, homes)
        else:
            ranks = ranks_beside_weights(profiled.program, homes, on_one_rank(profiled.program), {})
            arrangement = in_pieces(profiled.graph, ranks, range(len(ranks)))
        split.staged, split.arranged_for = (
            Staged(split, arrangement, self._peers.rank, self._peers.size),
            shards.holders,
        )
        return split.staged

"""`DataParallel`: every rank has the whole model, and gradients are averaged.

Ranks agree on an exchange, which names parameters and not operators. So each realises it on whatever it has: a
program for its own batch's shape, one still being tuned, or eager autograd.
"""

import contextlib
import time
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import torch

from opweave.capture.optimizer_reach import OptimizerReach
from opweave.capture.record.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.core.graph import Weight
from opweave.core.picture import Picture
from opweave.core.rank_check import check_rank_plan
from opweave.distributed.agreement import names_of_ranks_own
from opweave.distributed.data_parallel.averaging import Averaging, BucketUpdates
from opweave.distributed.data_parallel.buffers import SharedBuffers
from opweave.distributed.data_parallel.following import following_autograd
from opweave.distributed.data_parallel.overlap import Overlap, OverlappedCall, inputs_among, weights_in
from opweave.distributed.data_parallel.sharding import OptimizerShare, ShardedUpdate
from opweave.distributed.guards.stale_weights import PartialWeightsGuard, StaleWeightsGuard
from opweave.distributed.holdings import Holdings
from opweave.distributed.interpreter import Finish, Work
from opweave.distributed.local import Applied, StepRequest
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import DataParallel
from opweave.jit.outcome import Outcome
from opweave.planners.data_parallel import (
    BucketPlan,
    ExchangeProblem,
    actions_for,
    backward_groups,
    exchange_picture,
    first_exchange,
    forward_groups,
    ranked_exchanges,
)
from opweave.planners.replica_plan import ALL_GATHER, ALL_REDUCE, CALL, LOSS, REDUCE_SCATTER, UPDATE, ReplicaActions
from opweave.reports.report import Report
from opweave.runtime.autocast import without_autocast
from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.collectives import collectives_of
from opweave.runtime.comm.links import measure_all_reduce
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import CAPTURING, TRAINING, RollCall, fingerprint
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cpu.variants import MEMORY_FACTOR
from opweave.runtime.errors import preparing
from opweave.runtime.untimed import timing_may_decide
from opweave.search.race import Pace, Race

_MOST_CALLS_BEFORE_PLANNING = 100
# A warm-up loads the pieces, and waits for the previous plan's work. Each round ends in an all-reduce of the times.
_PACE = Pace(warm_ups=1, timed=1, most_rounds=6)
_EXCHANGES_RACED = {"auto": 3, "in-order": 2, "reverse-first-k": 2}
_SPARE_SHARED_BYTES = 2**23  # For measuring the link, and for flags and padding.
_IS_PROFILED, _NEEDS_WHOLE_OPTIMIZER = 2, 4  # Flags of the roll call, beside that of the buffers.
_DIFFERENCE = (
    "differ in which parameters need gradients, or in their buffers' sizes. "
    "Or updates are deferred and only one changed a buffer, which needs synchronize() first"
)


class Replicas(Ranks):
    pairwise = False

    def __init__(self, setup: Setup, strategy: DataParallel, peers: Peers, can_defer: bool, has_executor: bool) -> None:
        self._strategy, self._deferring = strategy, strategy.defer_updates and can_defer
        self._can_defer = can_defer
        self._averaging: Averaging | None = None  # Of this call.
        self._behind: Averaging | None = None  # Of an earlier call, whose updates are deferred.
        self._roll: RollCall | None = None
        self._follows_update, self._in_pieces = True, False
        self._accumulations: int | None = None  # The most for one gradient in the latest eager backward pass.
        self._busy_s = 0.0
        super().__init__(setup, _shared_tensors(setup.model), peers)
        self.replica, self.replicas = peers.rank, peers.size
        self._shards = self.peers.size * strategy.shard_optimizer
        self._reach = OptimizerReach(setup.optimizers if self._shards else (), setup.model)
        self._stale_state = PartialWeightsGuard(None, setup.optimizers, self._refuse_use_of_state)
        weights_bytes = sum(parameter.nbytes for parameter in setup.model.parameters())
        self.peers.share_memory(2 * weights_bytes + _SPARE_SHARED_BYTES, has_executor)
        self._shares_memory = self.peers.boards is not None
        self._collectives = collectives_of(self.peers, has_executor)
        self._list_model()
        self._start_over()
        weakref.finalize(self, _finish_at_exit, weakref.ref(self))

    def _list_model(self) -> None:
        model = self.setup.model
        self._all_parameters = [item for item in _shared_tensors(model) if isinstance(item, torch.nn.Parameter)]
        self._buffers = SharedBuffers(model, self.peers, names_of_ranks_own(model))
        self.stale_weights = self._new_guard()

    def _new_guard(self) -> StaleWeightsGuard:
        optimizers = () if self._shards else self.setup.optimizers
        return StaleWeightsGuard(self.setup.model, optimizers, self.on_use_between_calls)

    def _start_over(self) -> None:
        self._trainable = self._what_trains()
        self._parameters = list(compress(self._all_parameters, self._trainable))
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self._weights = [Weight(item.nbytes, (item.dtype, item.device.type)) for item in self._parameters]
        self._exchange = first_exchange(self._weights)
        self._updates = BucketUpdates(self._parameters, self.setup.optimizers)
        self._actions: dict[BucketPlan, ReplicaActions] = {}
        self._share: OptimizerShare | None = (
            OptimizerShare(self.peers, self._parameters, self.setup.optimizers) if self._shards else None
        )
        self._race: Race[BucketPlan] | None = None
        self._overlaps: weakref.WeakKeyDictionary[CpuRunner, dict[Hashable, Overlap]] = weakref.WeakKeyDictionary()
        self._basis: tuple[ProfiledProgram, list[Weight]] | None = None  # What rank 0 plans from.
        self._gain: float | None = None
        self._pictures: dict[BucketPlan, Picture] = {}
        self._started_at, self._calls_settled = self.calls, 0

    def _what_trains(self) -> list[bool]:
        return self.trained.among(self._all_parameters)

    def _has_other_layouts(self) -> bool:
        return self._share is not None and self._share.has_other_layouts()

    @property
    def settled(self) -> bool:
        return self._race is not None and self._race.has_leader

    @property
    def is_whole(self) -> bool:
        return self._behind is None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._stale_state.disarm()
        try:
            with super().working():
                yield
        finally:
            if self._share and not self._share.is_whole:
                self._stale_state.arm()

    def _refuse_use_of_state(self) -> None:
        raise OpweaveError(
            self.peers.failure
            or f"Rank {self.peers.rank} holds only a share of the optimizer's state: call synchronize() on every rank."
        )

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, Outcome]:
        began, local = time.perf_counter(), self.setup.local
        is_another_model, has_other_layouts = self.model_watch.has_changed(), self._has_other_layouts()
        if is_another_model or has_other_layouts or self._what_trains() != self._trainable:
            self._follow_change(is_another_model)
        self._roll = roll = self._open_call()
        if not self._in_pieces:
            self.catch_up()
        self._averaging = self._new_averaging() if updating else None
        self._in_pieces = False
        hooks: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._averaging and self._accumulations is not None:
            send = self._send_up_to if self._accumulations == 1 else None
            hooks = following_autograd(self._parameters, self._exchange, send)
        with hooks as counts:
            result, outcome = local.compute(args, kwargs, request, self)
        if updating:
            self._accumulations = max(counts or [0]) if outcome.used_autograd else None
        else:
            self.trained.note_call(self._all_parameters)
        roll.confirm()
        self._buffers.end_call()
        self._busy_s += time.perf_counter() - began
        return result, outcome

    def _follow_change(self, is_another_model: bool) -> None:
        """Another model starts from rank 0's tensors, as it would in a new DistributedDataParallel."""
        self.catch_up()
        if is_another_model:
            self.agree_on_changed_model()
            self._buffers.drop_what_was_sent_ahead()
            broadcast(self.peers, _shared_tensors(self.setup.model))
            self._list_model()
            self._accumulations = None
        if self._share:
            self.call_roll(CAPTURING, (fingerprint(self._what_trains()), _DIFFERENCE)).confirm()
            self._share.gather(with_gradients=False)
        self._start_over()

    def evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.stale_weights.disarm()
        self._buffers.take_for_evaluation()
        return super().evaluate(args, kwargs)

    def _open_call(self) -> RollCall:
        changed = self._buffers.look()
        content = fingerprint(self._trainable, sum(self._buffers.sizes), changed)
        self._calls_settled += self.setup.local.settled
        profiled = self._basis is not None or self._calls_settled > 1  # Some steps never run in pieces.
        flags = self._buffers.flags
        if profiled or self.calls - self._started_at > _MOST_CALLS_BEFORE_PLANNING:
            flags |= _IS_PROFILED
        if self._share and (reason := self._reach.why_all_is_needed()):
            self.give_up("shard the optimizer", reason, "every rank keeps all of its state")
            flags |= _NEEDS_WHOLE_OPTIMIZER
        roll = self.call_roll(TRAINING, (content, _DIFFERENCE), flags)
        if self._follows_update:
            self._buffers.share(roll, outdated=bool(changed))
        self._follows_update = False
        return roll

    def _send_buffers_ahead(self) -> None:
        if self._averaging and self._roll:
            self._buffers.send_ahead(self._roll, each_rank_checks=self._deferring)

    def _new_averaging(self) -> Averaging:
        if self._share:
            self._share.drop_gradients()
            return ShardedUpdate(self._collectives, self._parameters, self._exchange, self._share)
        return Averaging(self._collectives, self._parameters, self._exchange)

    def _actions_of(self, exchange: BucketPlan) -> ReplicaActions:
        if exchange not in self._actions:
            self._actions[exchange] = actions_for(exchange, self._weights, self._deferring, self._shards)
        return self._actions[exchange]

    @property
    def _work(self) -> Work:
        return {
            CALL: lambda _: None,
            ALL_REDUCE: self._start_reduce,
            REDUCE_SCATTER: self._start_reduce,
            UPDATE: self._update_behind,
        }

    def _start_reduce(self, position: int) -> Finish | None:
        if self._averaging is None:  # This call only accumulates.
            return None
        if position == 0:
            self.catch_up()
            if self._roll:
                self._roll.confirm()
            self._collectives.begin_round()
        return self._averaging.start_reduce(position)

    def _send_up_to(self, count: int) -> None:
        assert self._averaging is not None
        reduces = self._actions_of(self._averaging.exchange).reduces
        self.interpreter.perform(reduces[len(self._averaging.buckets) : count], self._work)

    def _update_behind(self, position: int) -> None:
        if self._behind:
            self._behind.update(position)

    def catch_up(self) -> None:
        """Make what was deferred. It needs nothing more from other ranks: they sent all before their call ended."""
        if self._behind:
            self.interpreter.perform(chain.from_iterable(self._actions_of(self._behind.exchange).tails), self._work)
            self._behind = None

    def run_in_pieces(
        self, runner: CpuRunner, capture: Capture, inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        numbers = {at: self._numbers[id(item)] for at, item in enumerate(inputs) if id(item) in self._numbers}
        if capture.has_sparse_gradients:
            return None
        overlap = self._overlap(runner, capture, numbers)
        if self._behind and self._behind.exchange != self._exchange:
            self.catch_up()

        def after_forward(_: None) -> None:
            self._behind = None
            if self._deferring and not overlap.backward_writes_inputs:
                self._send_buffers_ahead()

        call = OverlappedCall(overlap, inputs)
        self.interpreter.perform(overlap.actions, {**self._work, **call.work, LOSS: after_forward})
        self._in_pieces = True
        return call.outputs()

    @preparing()
    def _overlap(self, runner: CpuRunner, capture: Capture, numbers: dict[int, int]) -> Overlap:
        key = (self._exchange, tuple(numbers.items()))
        known = self._overlaps.setdefault(runner, {})
        if key not in known:
            profiled = runner.profiled()
            weights = weights_in(profiled, capture, numbers, self._weights)
            exchange, actions = self._exchange, self._actions_of(self._exchange)
            forward = forward_groups(profiled.graph, weights, exchange, self._deferring)
            passes = forward, exchange.computed, backward_groups(profiled.graph, weights, exchange)
            check_rank_plan(actions.calls(2, *passes))
            gradients = inputs_among(numbers, map(exchange.buckets.__getitem__, exchange.computed))
            known[key] = Overlap(profiled, capture, actions.computing(*passes, with_tails=self._deferring), gradients)
            self._basis = profiled, weights
        if len(known) > 1 and (self._race is None or self._race.is_over):  # Only a race comes back to another plan.
            self._overlaps[runner] = {key: known[key]}
        return known[key]

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        began = time.perf_counter()
        self._averaging = averaging = self._averaging or self._new_averaging()
        self.catch_up()
        self._send_buffers_ahead()
        self._send_up_to(len(averaging.exchange.buckets))
        self.trained.note_update()
        self._averaging, self._follows_update, has_kernel = None, True, self.setup.local.has_executor
        if isinstance(averaging, ShardedUpdate) and self._roll and self._roll.ranks_with(_NEEDS_WHOLE_OPTIMIZER):
            return self._stop_sharding(averaging)
        if isinstance(averaging, ShardedUpdate):
            applied = self._update_share(averaging, max_norm)
        else:
            applied = Applied(is_complete=plain_update and has_kernel and averaging.prepare_updates(self._updates))
        self._behind = averaging
        if applied.is_complete and self._deferring:
            averaging.keeps_gradients = False
        else:
            self.catch_up()
        busy_s, self._busy_s = self._busy_s + time.perf_counter() - began, 0.0
        if self._race is None and self._roll and len(self._roll.ranks_with(_IS_PROFILED)) == self.peers.size:
            self.on_use_between_calls()
            self._race = Race(self._planned(), _PACE, pool=self.peers.summed)
        elif self._race and not self._race.is_over:
            self._race.observe(busy_s)
        if self._race:
            self._exchange = self._race.arm
        return applied

    def _stop_sharding(self, update: ShardedUpdate) -> Applied:
        """The update is left to the optimizers themselves."""
        self.interpreter.perform([reduce.wait() for reduce in self._actions_of(update.exchange).reduces], {})
        update.make_whole_instead()
        self._shards = 0
        self.stale_weights = self._new_guard()
        self._deferring &= self.setup.options["clip_grad_norm"] is None
        self._start_over()
        return Applied()

    def _update_share(self, update: ShardedUpdate, max_norm: float | None) -> Applied:
        assert self._share is not None
        actions = self._actions_of(update.exchange)
        with self._share.in_optimizers(), without_autocast():
            as_they_arrive = update.prepare(max_norm, self.setup.local.has_executor)
            chosen = chain.from_iterable(actions.updates) if as_they_arrive else actions.updates_at_once()
            self.interpreter.perform(chosen, {UPDATE: update.update, ALL_GATHER: update.start_gather})
        return Applied(update.grad_norm, is_complete=True)

    def _planned(self) -> list[BucketPlan]:
        # With three ranks or more, buckets decide the order of sums; so no timing may decide the buckets.
        timed = self._basis is not None and self._parameters and timing_may_decide()
        if not self.peers.shared(bool(timed)):
            return [self._exchange]
        settings, cores = self.setup.context.settings, len(self.setup.context.topology.cores)
        links = measure_all_reduce(self._collectives, sum(weight.size_bytes for weight in self._weights) // 8, cores)
        exchanges, gain, pictures = [], None, {}
        if self.peers.rank == 0 and self._basis:
            (profiled, weights), schedule = self._basis, self._strategy.schedule
            limit_bytes = settings.memory_limit_bytes or MEMORY_FACTOR * profiled.graph.ordinary_peak_bytes
            problem = ExchangeProblem(
                profiled.graph, profiled.seconds, weights, *links, limit_bytes, self._deferring, shards=self._shards
            )
            exchanges = ranked_exchanges(problem, schedule)[: _EXCHANGES_RACED[schedule]]
            pictures = {exchange: exchange_picture(problem, exchange) for exchange in exchanges}
            if self._can_defer and not self._deferring:
                deferred = ranked_exchanges(replace(problem, deferred=True), schedule)[0]
                gain = (exchanges[0].step_s or 1.0) / (deferred.step_s or 1.0)
        exchanges, self._gain, self._pictures = self.peers.shared((exchanges, gain, pictures))
        return exchanges

    def make_whole(self) -> None:
        self.finish_transfers()
        if self._share and not self._share.is_whole:
            if not self.peers.connected:
                raise OpweaveError("The process group is gone. Call synchronize() or close() before destroying it.")
            self._share.gather(with_gradients=self._follows_update)

    def finish_transfers(self) -> None:
        self.stale_weights.disarm()
        self.on_use_between_calls()
        self._buffers.finish_transfer()

    @contextlib.contextmanager
    def holdings(self, loading: bool) -> Iterator[Holdings]:
        if self._has_other_layouts():
            self._follow_change(is_another_model=False)
        if self._share and (loading or not self._share.is_whole):
            yield self._share.holdings()
        else:
            yield Holdings(self.peers.rank)

    def resume(self, progress: Mapping[str, Any]) -> None:
        self._follows_update = True
        self.trained.note_update()
        self._buffers.drop_what_was_sent_ahead()

    def on_use_between_calls(self) -> None:
        if self._behind:
            self._behind.keeps_gradients = True
            with torch.inference_mode(False):
                self.catch_up()
            torch.clear_autocast_cache()

    def release(self) -> None:
        self._overlaps.clear()
        self._basis = None

    @property
    def _leader(self) -> BucketPlan:
        return self._race.leader if self._race else self._exchange

    def facts(self) -> dict[str, Any]:
        return {
            "strategy": "DataParallel",
            "schedule": self._strategy.schedule,
            "buckets": len(self._leader.buckets),
            "reordered_gradients": self._leader.reordered,
            "defers_updates": self._deferring,
            "shards_optimizer": bool(self._shards),
            "shares_memory": self._shares_memory,
            "simulated_step_s": self._leader.step_s,
            "simulated_gain_from_defer_updates": self._gain,
        }

    def described(self, report: Report) -> Report:
        return replace(
            super().described(report),
            planned=self._pictures.get(self._leader),
            simulated_peak_bytes=self._basis[0].graph.ordinary_peak_bytes if self._basis else None,
        )


def _shared_tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    own = names_of_ranks_own(model)
    return [tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name not in own]


def _finish_at_exit(replicas: "weakref.ref[Replicas]") -> None:
    """Other ranks may still need this one's part of an all-reduce."""
    if (alive := replicas()) is not None:
        with contextlib.suppress(OpweaveError):
            alive.finish_transfers()

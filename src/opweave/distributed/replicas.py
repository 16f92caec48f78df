"""`DataParallel`: every rank has the whole model, and gradients are averaged.

Ranks agree on an exchange, which names parameters and not operators. So each realises it on whatever it has: a
program for its own batch's shape, one still being tuned, or eager autograd.
"""

import contextlib
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.optimizers import why_not_native
from opweave.capture.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.core.graph import Weight
from opweave.core.picture import Picture
from opweave.distributed.averaging import Averaging
from opweave.distributed.buffers import SharedBuffers
from opweave.distributed.overlap import Overlap, weights_in
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import DataParallel
from opweave.planners.data_parallel import (
    BucketPlan,
    ExchangeProblem,
    exchange_picture,
    first_exchange,
    forward_groups,
    ranked_exchanges,
)
from opweave.reports.report import Report
from opweave.runtime.comm.links import measure_all_reduce
from opweave.runtime.comm.roll_call import TRAINING, RollCall, fingerprint
from opweave.runtime.cpu.pieces import ProfiledProgram
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.cpu.variants import MEMORY_FACTOR
from opweave.runtime.errors import preparing
from opweave.runtime.runner import Applied, StepOutcome, StepRequest
from opweave.search.race import Pace, Race

_MOST_CALLS_BEFORE_PLANNING = 100
# A warm-up loads the pieces, and waits for the previous plan's work. Each round ends in an all-reduce of the times.
_PACE = Pace(warm_ups=1, timed=1, most_rounds=6)
_EXCHANGES_RACED = {"auto": 3, "in-order": 2, "reverse-first-k": 2}
_DIFFERENCE = (
    "differ in which parameters need gradients, or in their buffers' sizes. "
    "Or updates are deferred and only one changed a buffer, which needs synchronize() first"
)


class Replicas(Ranks):
    pairwise = False

    def __init__(self, setup: Setup, strategy: DataParallel, can_defer: bool) -> None:
        self._strategy, self._deferring = strategy, strategy.defer_updates and can_defer
        self._can_defer = can_defer
        self._averaging: Averaging | None = None  # Of this call.
        self._behind: Averaging | None = None  # Of an earlier call, whose updates are deferred.
        self._roll: RollCall | None = None
        self._follows_update, self._in_pieces = True, False
        self._accumulations: int | None = None  # The most for one gradient in the latest eager backward pass.
        self._busy_s = 0.0
        super().__init__(setup, [*setup.model.parameters(), *setup.model.buffers()])
        self._start_over()
        weakref.finalize(self, _finish_at_exit, weakref.ref(self))

    def _start_over(self) -> None:
        self._all_parameters = list(self.setup.model.parameters())
        self._buffers = SharedBuffers(self.setup.model, self.peers)
        self._trainable = self._what_trains()
        self._parameters = [parameter for parameter in self._all_parameters if parameter.requires_grad]
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self._weights = [Weight(item.nbytes, (item.dtype, item.device.type)) for item in self._parameters]
        self._exchange = first_exchange(self._weights)
        self._race: Race[BucketPlan] | None = None
        self._overlaps: weakref.WeakKeyDictionary[CpuRunner, tuple[Hashable, Overlap]] = weakref.WeakKeyDictionary()
        self._basis: tuple[ProfiledProgram, list[Weight]] | None = None  # What rank 0 plans from.
        self._gain: float | None = None
        self._pictures: dict[BucketPlan, Picture] = {}
        self._started_at, self._calls_settled = self.calls, 0

    def _what_trains(self) -> tuple[list[bool], int]:
        """A layer added later shows in the optimizers; listing the model's parameters on each call is slow."""
        optimized = sum(len(group["params"]) for item in self.setup.optimizers for group in item.param_groups)
        return [parameter.requires_grad for parameter in self._all_parameters], optimized

    @property
    def settled(self) -> bool:
        return self._race is not None and self._race.has_leader

    @property
    def is_whole(self) -> bool:
        return self._behind is None

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, StepOutcome]:
        began, local = time.perf_counter(), self.setup.local
        if self._what_trains() != self._trainable:
            self.catch_up()
            self._buffers.drop_what_was_sent_ahead()
            self._start_over()
        self._roll = roll = self._open_call()
        if not self._in_pieces:
            self.catch_up()
        self._averaging = self._new_averaging() if updating else None
        self._in_pieces, computing_from = False, time.perf_counter()
        hooks = contextlib.nullcontext(None)
        if self._averaging and self._accumulations is not None:
            hooks = self._averaging.following_autograd(trusted=self._accumulations == 1)  # type: ignore[assignment]
        with hooks as counts:
            result, outcome = local.compute(args, kwargs, request, self)
        if updating:
            self._accumulations = None if outcome.includes_backward else max(counts or [0])
        local.finished(args, kwargs, outcome, time.perf_counter() - computing_from)
        roll.confirm()
        self._send_buffers_ahead()
        self._buffers.end_call()
        self._busy_s += time.perf_counter() - began
        return result, outcome

    def _open_call(self) -> RollCall:
        changed = self._buffers.look()
        content = fingerprint(self._trainable, sum(map(torch.numel, self._buffers.tensors)), changed)
        self._calls_settled += self.setup.local.settled
        profiled = self._basis is not None or self._calls_settled > 1  # Some steps never run in pieces.
        vote = profiled or self.calls - self._started_at > _MOST_CALLS_BEFORE_PLANNING
        roll = self.call_roll(TRAINING, (content, _DIFFERENCE), vote)
        if self._follows_update:
            self._buffers.share(roll, outdated=bool(changed))
        self._follows_update = False
        return roll

    def _send_buffers_ahead(self) -> None:
        if self._deferring and self._averaging and self._roll:
            self._buffers.send_ahead(self._roll)

    def _new_averaging(self) -> Averaging:
        return Averaging(self.peers, self._parameters, self._exchange, self._roll, self.setup.local.has_executor)

    def catch_up(self) -> None:
        """Make the deferred updates. It needs nothing more from other ranks: they sent all before their call ended."""
        self._apply_deferred(len(self._all_parameters))
        self._behind = None

    def _apply_deferred(self, buckets: int) -> None:
        if self._behind:
            with self.span("deferred updates", "update"):
                self._behind.apply(buckets, keep_gradients=False)

    def run_in_pieces(
        self, runner: CpuRunner, capture: Capture, inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        numbers = {at: self._numbers[id(item)] for at, item in enumerate(inputs) if id(item) in self._numbers}
        if capture.has_sparse_gradients:
            return None
        overlap, exchange = self._overlap(runner, capture, numbers), self._exchange
        if self._behind and self._behind.exchange != exchange:
            self.catch_up()

        def after_forward() -> None:
            self.catch_up()
            if not overlap.backward_writes_inputs:
                self._send_buffers_ahead()

        send = self._averaging.ready if self._averaging else lambda _: None
        outputs = overlap.run(inputs, self.span, self._apply_deferred, after_forward, send)
        self._in_pieces = True
        return outputs

    @preparing()
    def _overlap(self, runner: CpuRunner, capture: Capture, numbers: dict[int, int]) -> Overlap:
        key = (self._exchange, tuple(numbers.items()))
        if runner not in self._overlaps or self._overlaps[runner][0] != key:
            profiled = runner.profiled()
            weights = weights_in(profiled, capture, numbers, self._weights)
            forward = forward_groups(profiled.graph, weights, self._exchange)
            if not self._deferring:
                forward = [(len(self._exchange.buckets), range(forward[-1][1].stop))]
            overlap = Overlap(profiled, capture, numbers, weights, forward, self._exchange)
            self._overlaps[runner], self._basis = (key, overlap), (profiled, weights)
        return self._overlaps[runner][1]

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        began, averaging = time.perf_counter(), self._averaging or self._new_averaging()
        self._averaging, self._follows_update = None, True
        count = len(averaging.exchange.buckets)
        averaging.ready(*range(count))
        optimizers = self.setup.optimizers
        updates = plain_update and not any(map(why_not_native, optimizers)) and averaging.prepare_updates(optimizers)
        if updates and self._deferring:
            self._behind = averaging
        else:
            with self.span("all-reduces and updates", "update"):
                averaging.apply(count, keep_gradients=True)
        busy_s, self._busy_s = self._busy_s + time.perf_counter() - began, 0.0
        if self._race is None and self._roll and self._roll.all_voted():
            self.on_use_between_calls()
            self._race = Race(self._planned(), _PACE, pool=self.peers.summed)
        elif self._race and not self._race.is_over:
            self._race.observe(busy_s)
        if self._race:
            self._exchange = self._race.arm
        return Applied(is_complete=updates)

    def _planned(self) -> list[BucketPlan]:
        # With three ranks or more, buckets decide the order of sums; so no timing may decide the buckets.
        timed = self._basis is not None and self._parameters and not torch.are_deterministic_algorithms_enabled()
        if not self.peers.shared(bool(timed)):
            return [self._exchange]
        settings, cores = self.setup.context.settings, len(self.setup.context.topology.cores)
        links = measure_all_reduce(self.peers, sum(weight.size_bytes for weight in self._weights) // 8, cores)
        exchanges, gain, pictures = [], None, {}
        if self.peers.rank == 0 and self._basis:
            (profiled, weights), schedule = self._basis, self._strategy.schedule
            limit_bytes = settings.memory_limit_bytes or MEMORY_FACTOR * profiled.graph.ordinary_peak_bytes
            problem = ExchangeProblem(profiled.graph, profiled.seconds, weights, *links, limit_bytes, self._deferring)
            exchanges = ranked_exchanges(problem, schedule)[: _EXCHANGES_RACED[schedule]]
            pictures = {exchange: exchange_picture(problem, exchange) for exchange in exchanges}
            if self._can_defer and not self._deferring:
                deferred = ranked_exchanges(replace(problem, deferred=True), schedule)[0]
                gain = (exchanges[0].step_s or 1.0) / (deferred.step_s or 1.0)
        exchanges, self._gain, self._pictures = self.peers.shared((exchanges, gain, pictures))
        return exchanges

    def make_whole(self) -> None:
        self.on_use_between_calls()
        self._buffers.drop_what_was_sent_ahead()

    def on_use_between_calls(self) -> None:
        if self._behind:
            with torch.inference_mode(False):
                self._behind.apply(len(self._all_parameters), keep_gradients=True)
            self._behind = None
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
            "simulated_step_s": self._leader.step_s,
            "simulated_gain_from_defer_updates": self._gain,
        }

    def described(self, report: Report) -> Report:
        return replace(super().described(report), planned=self._pictures.get(self._leader))


def _finish_at_exit(replicas: "weakref.ref[Replicas]") -> None:
    """Other ranks may still need this one's part of an all-reduce."""
    if (alive := replicas()) is not None:
        with contextlib.suppress(OpweaveError):
            alive.make_whole()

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

from opweave.capture.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.core.graph import Weight
from opweave.core.picture import Picture
from opweave.planners.data_parallel import (
    Exchange,
    ExchangeProblem,
    exchange_picture,
    first_exchange,
    forward_groups,
    ranked_exchanges,
)
from opweave.reports.report import Report
from opweave.runtime.cpu.pieces import Tuned
from opweave.runtime.distributed.links import measure_all_reduce
from opweave.runtime.distributed.roll_call import TRAINING, RollCall, fingerprint
from opweave.step.call import Call
from opweave.step.parallel.averaging import Averaging
from opweave.step.parallel.buffers import SharedBuffers
from opweave.step.parallel.exchange_race import ExchangeRace
from opweave.step.parallel.overlap import Overlap, weights_in
from opweave.step.parallel.ranks import Ranks, Setup
from opweave.step.parallel.strategies import DataParallel
from opweave.step.scheduled import MEMORY_FACTOR, Scheduled, preparing

_MOST_CALLS_BEFORE_PLANNING = 100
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
        self._race: ExchangeRace | None = None
        self._overlaps: weakref.WeakKeyDictionary[Scheduled, tuple[Hashable, Overlap]] = weakref.WeakKeyDictionary()
        self._basis: tuple[Tuned, list[Weight]] | None = None  # What rank 0 plans from.
        self._gain: float | None = None
        self._pictures: dict[Exchange, Picture] = {}
        self._started_at, self._calls_settled = self.calls, 0

    def _what_trains(self) -> tuple[list[bool], int]:
        """A layer added later shows in the optimizers; listing the model's parameters on each call is slow."""
        optimized = sum(len(group["params"]) for item in self.setup.optimizers for group in item.param_groups)
        return [parameter.requires_grad for parameter in self._all_parameters], optimized

    @property
    def settled(self) -> bool:
        return self._race is not None and self._race.decided

    @property
    def is_whole(self) -> bool:
        return self._behind is None

    def compute(self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, updating: bool) -> Any:
        began, gradients = time.perf_counter(), self.setup.gradients
        if self._what_trains() != self._trainable:
            self.catch_up()
            self._buffers.drop_what_was_sent_ahead()
            self._start_over()
        self._roll = roll = self._open_call()
        if not self._in_pieces:
            self.catch_up()
        self._averaging = self._new_averaging() if updating else None
        call.interleaver, self._in_pieces, computing_from = self, False, time.perf_counter()
        hooks = contextlib.nullcontext(None)
        if self._averaging and self._accumulations is not None:
            hooks = self._averaging.following_autograd(trusted=self._accumulations == 1)  # type: ignore[assignment]
        with hooks as counts:
            result = gradients.compute(args, kwargs, call)
        if updating:
            self._accumulations = None if call.backward_done else max(counts or [0])
        gradients.finished(args, kwargs, call, time.perf_counter() - computing_from)
        roll.confirm()
        self._send_buffers_ahead()
        self._buffers.end_call()
        self._busy_s += time.perf_counter() - began
        return result

    def _open_call(self) -> RollCall:
        changed = self._buffers.look()
        content = fingerprint(self._trainable, sum(map(torch.numel, self._buffers.tensors)), changed)
        self._calls_settled += self.setup.gradients.settled
        tuned = self._basis is not None or self._calls_settled > 1  # Some steps never run in pieces.
        vote = tuned or self.calls - self._started_at > _MOST_CALLS_BEFORE_PLANNING
        roll = self.call_roll(TRAINING, (content, _DIFFERENCE), vote)
        if self._follows_update:
            self._buffers.share(roll, outdated=bool(changed))
        self._follows_update = False
        return roll

    def _send_buffers_ahead(self) -> None:
        if self._deferring and self._averaging and self._roll:
            self._buffers.send_ahead(self._roll)

    def _new_averaging(self) -> Averaging:
        return Averaging(self.peers, self._parameters, self._exchange, self._roll, self.setup.gradients.native)

    def catch_up(self) -> None:
        """Make the deferred updates. It needs nothing more from other ranks: they sent all before their call ended."""
        self._apply_deferred(len(self._all_parameters))
        self._behind = None

    def _apply_deferred(self, buckets: int) -> None:
        if self._behind:
            with self.span("deferred updates", "update"):
                self._behind.apply(buckets, keep_gradients=False)

    def run_in_pieces(
        self, scheduled: Scheduled, capture: Capture, inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        numbers = {at: self._numbers[id(item)] for at, item in enumerate(inputs) if id(item) in self._numbers}
        if any(len(parts) > 1 for _, parts in capture.gradients):
            return None
        overlap, exchange = self._overlap(scheduled, capture, numbers), self._exchange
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
    def _overlap(self, scheduled: Scheduled, capture: Capture, numbers: dict[int, int]) -> Overlap:
        key = (self._exchange, tuple(numbers.items()))
        if scheduled not in self._overlaps or self._overlaps[scheduled][0] != key:
            tuned = scheduled.tuned()
            weights = weights_in(tuned, capture, numbers, self._weights)
            forward = forward_groups(tuned.graph, weights, self._exchange)
            if not self._deferring:
                forward = [(len(self._exchange.buckets), range(forward[-1][1].stop))]
            overlap = Overlap(tuned, capture, numbers, weights, forward, self._exchange)
            self._overlaps[scheduled], self._basis = (key, overlap), (tuned, weights)
        return self._overlaps[scheduled][1]

    def combine(self, call: Call, plain_update: bool) -> None:
        began, averaging = time.perf_counter(), self._averaging or self._new_averaging()
        count, self._averaging, self._follows_update = len(averaging.exchange.buckets), None, True
        averaging.ready(*range(count))
        call.all_updated = plain_update and averaging.prepare_updates(self.setup.optimizers)
        if call.all_updated and self._deferring:
            self._behind = averaging
        else:
            with self.span("all-reduces and updates", "update"):
                averaging.apply(count, keep_gradients=True)
        busy_s, self._busy_s = self._busy_s + time.perf_counter() - began, 0.0
        if self._race is None and self._roll and self._roll.all_voted():
            self.on_use_between_calls()
            self._race = ExchangeRace(self.peers, self._planned())
        elif self._race and not self._race.decided:
            self._race.observe(busy_s)
        self._exchange = self._race.exchange if self._race else self._exchange

    def _planned(self) -> list[Exchange]:
        # With three ranks or more, buckets decide the order of sums; so no timing may decide the buckets.
        timed = self._basis is not None and self._parameters and not torch.are_deterministic_algorithms_enabled()
        if not self.peers.shared(bool(timed)):
            return [self._exchange]
        settings, cores = self.setup.engine.settings, len(self.setup.engine.topology.cores)
        links = measure_all_reduce(self.peers, sum(weight.size_bytes for weight in self._weights) // 8, cores)
        exchanges, gain, pictures = [], None, {}
        if self.peers.rank == 0 and self._basis:
            (tuned, weights), schedule = self._basis, self._strategy.schedule
            limit_bytes = settings.memory_limit_bytes or MEMORY_FACTOR * tuned.graph.ordinary_peak_bytes
            problem = ExchangeProblem(tuned.graph, tuned.seconds, weights, *links, limit_bytes, self._deferring)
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

    def facts(self) -> dict[str, Any]:
        return {
            "strategy": "DataParallel",
            "schedule": self._strategy.schedule,
            "buckets": len(self._exchange.buckets),
            "reordered_gradients": self._exchange.reordered,
            "defers_updates": self._deferring,
            "simulated_step_s": self._exchange.step_s,
            "simulated_gain_from_defer_updates": self._gain,
        }

    def described(self, report: Report) -> Report:
        return replace(super().described(report), planned=self._pictures.get(self._exchange))


def _finish_at_exit(replicas: "weakref.ref[Replicas]") -> None:
    """Other ranks may still need this one's part of an all-reduce."""
    if (alive := replicas()) is not None:
        with contextlib.suppress(OpweaveError):
            alive.make_whole()

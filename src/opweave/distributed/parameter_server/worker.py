"""A worker: pulls weights while its forward pass runs, and pushes gradients while its backward pass does."""

import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opweave.capture.record.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.core.graph import Weight
from opweave.core.rank_check import check_rank_plan
from opweave.core.rank_plan import Kind, RankAction
from opweave.distributed.data_parallel.buffers import buffers_affecting_results
from opweave.distributed.data_parallel.overlap import Overlap, OverlappedCall, inputs_among, weights_in
from opweave.distributed.guards.watched_state import watchable_state_of
from opweave.distributed.interpreter import Finish
from opweave.distributed.local import Applied, StepRequest
from opweave.distributed.parameter_server.collective_watch import CollectiveWatch
from opweave.distributed.parameter_server.contents import Contents
from opweave.distributed.parameter_server.member import Member
from opweave.distributed.parameter_server.messages import Buffers, Close, Fetch, Pull, Push, Stop, Updated
from opweave.distributed.parameter_server.server import CHANGED_ON_WORKER, LATE_HOOKS, silence
from opweave.distributed.parameter_server.turns import PullTimer
from opweave.distributed.ranks import Setup
from opweave.distributed.strategies import ParameterServer
from opweave.jit.outcome import Outcome
from opweave.planners.parameter_server import pull_order
from opweave.planners.replica_plan import LOSS
from opweave.planners.worker_plan import PULL, PUSH, plan_worker, pulls
from opweave.runtime.comm.bucket import SPARSE_REFUSED
from opweave.runtime.comm.channel import Channel, ChannelDownError
from opweave.runtime.comm.peers import Peers
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.errors import preparing

# A write through `.data` inside a call shows only in a checksum, which costs too much to take in every call.
_AUDITED_AT_FIRST, _AUDIT_EVERY = 4, 64


class Worker(Member):
    def __init__(self, setup: Setup, strategy: ParameterServer, peers: Peers) -> None:
        super().__init__(setup, strategy, peers)
        self._parameters = self.layout.parameters
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        self._order = list(range(len(self._parameters)))[:: -1 if strategy.order == "reverse" else 1]
        self._trained: set[int] = set()  # At any time so far.
        self._targets: list[torch.Tensor] = []  # By part.
        self._arriving: list[RankAction] = []
        self._overlaps: weakref.WeakKeyDictionary[CpuRunner, tuple[Hashable, Overlap]]
        self._overlaps = weakref.WeakKeyDictionary()
        self._has_pulled = self._has_pushed = self._pushes_early = self._is_planned = self._settled = False
        self._is_whole, self._calls_settled = True, 0
        self._took_s: list[float | None] = [None] * len(self.channels)
        self._asked_at = self._pulled_at = self._bytes_per_s = 0.0
        self._pulls, self._hooks = 0, self.layout.hooks()
        self._restarted: set[int] = set()  # Weights whose state the user has removed, and the servers have not yet.
        self._norm_for_servers: float | None = None  # The most that the mean's may be.
        self._collectives = CollectiveWatch()

    @property
    def settled(self) -> bool:
        return self._settled

    @property
    def is_whole(self) -> bool:
        return self._is_whole or self.peers.failure is not None

    @contextmanager
    def working(self) -> Iterator[None]:
        with super().working():
            try:
                yield
            except ChannelDownError as error:
                raise self.stop(self._last_words(error)) from error

    def _last_words(self, error: ChannelDownError) -> str:
        try:
            while not isinstance(message := self.channels[error.rank].receive(), Stop):
                pass
        except ChannelDownError:
            return silence(error, self.setup.timeout_s, "server")
        return message.reason

    def _answer_of(self, channel: Channel) -> Any:
        while (message := channel.receive()) is None:
            pass
        if isinstance(message, Stop):
            raise self.stop(message.reason)
        return message

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, Outcome]:
        local = self.setup.local
        self.require_same_model()
        if not self._has_pulled:
            self._pull()
        elif self.contents:  # Between the calls of an accumulation.
            self._require_unchanged()
        self._calls_settled += local.settled
        self._norm_for_servers = None if self.strategy.asynchronous else request.max_norm
        self._pushes_early = updating and request.max_norm == self._norm_for_servers
        began = time.perf_counter()
        with self._collectives.during_call():
            result, outcome = local.compute(args, kwargs, request, self)
        self.catch_up()
        return result, outcome._replace(raced_s=time.perf_counter() - max(began, self._pulled_at))

    def _pull(self) -> None:
        layout, changed = self.layout, not self._targets and self.has_changed_since_joining()
        if self._targets:
            self._require_unchanged()
        else:
            self._note_restarts()
            self._hooks = layout.hooks()
            self._targets = [layout.weights_of(number) for number in range(len(layout.parts))]
        self.contents = None
        for optimizer in self.setup.optimizers:
            optimizer.state.clear()
            watchable_state_of(optimizer)  # The stamp must see the dictionary that will be watched.
        self._trained.update(number for number, parameter in enumerate(self._parameters) if parameter.requires_grad)
        wanted, buffers = [number for number in self._order if number in self._trained], self._buffers_to_share()
        self._has_pulled, self._is_whole, self._asked_at = True, False, time.perf_counter()
        for server, (channel, parts) in enumerate(zip(self.channels, self._by_server(wanted), strict=True)):
            channel.send(Pull(parts, changed, None if server else buffers, self._took_s[server], self._hooks))
        self._arriving = pulls(wanted, [parameter.nbytes for parameter in self._parameters])
        self.interpreter.perform(self._arriving, {PULL: self._start_pull})
        self._took_s = PullTimer(self.channels, len(layout.parts), self._asked_at).took_s
        torch.autograd.graph.increment_version([self._parameters[number] for number in wanted])
        self.stamp = layout.stamp()
        if buffers == {}:
            layout.load_buffers(self._answer_of(self.channels[0]))
        self._pulls += 1
        if self._pulls <= _AUDITED_AT_FIRST or self._pulls % _AUDIT_EVERY == 0:
            self.catch_up()
            self.contents = Contents(layout)

    def _start_pull(self, number: int) -> Finish:
        channels = [(self.channels[self.layout.parts[part].server], part) for part in self.layout.parts_of[number]]
        arrivals = [(channel, channel.start_receive(self._targets[part], part)) for channel, part in channels]

        def finish() -> None:
            for channel, arrival in arrivals:
                channel.wait(arrival)

        return finish

    def _buffers_to_share(self) -> Buffers | None:
        """As under DDP, a synchronous step starts from the first worker's buffers."""
        if self.strategy.asynchronous or not (buffers := buffers_affecting_results(self.setup.model)):
            return None
        return buffers if self.peers.rank == self.strategy.servers else {}

    def _require_unchanged(self) -> None:
        if (stamp := self.layout.stamp()) != self.stamp:
            pairs = zip(self._parameters, stamp, self.stamp, strict=False)
            names = (self.layout.name(parameter) for parameter, now, before in pairs if now != before)
            raise OpweaveError(f"{next(names, 'The optimizer')} {CHANGED_ON_WORKER}.")
        if self.layout.hooks() != self._hooks:
            raise OpweaveError(f"The optimizer {LATE_HOOKS}.")
        if self.contents is None:
            return
        if written := self.contents.written_weights():
            raise OpweaveError(f"{self.layout.name(self._parameters[written[0]])} {CHANGED_ON_WORKER}.")
        if edited := self._note_restarts():
            name = self.layout.name(self._parameters[edited[0]])
            raise OpweaveError(f"The optimizer's state for {name} {CHANGED_ON_WORKER}.")

    def _note_restarts(self) -> list[int]:
        """Returns the weights whose state was changed, but not removed."""
        removed, edited = self.contents.changed_states() if self.contents else ([], [])
        self._restarted.update(removed)
        return edited

    def _by_server(self, weights: Iterable[int]) -> list[list[int]]:
        parts: list[list[int]] = [[] for _ in self.channels]
        for number in weights:
            for part in self.layout.parts_of[number]:
                parts[self.layout.parts[part].server].append(part)
        return parts

    def catch_up(self) -> None:
        if self._arriving:
            size_bytes = sum(pull.size_bytes for pull in self._arriving)
            self.interpreter.perform([pull.wait() for pull in self._arriving], {})
            self._arriving = []
            self._pulled_at = time.perf_counter()
            self._bytes_per_s = max(self._bytes_per_s, size_bytes / (self._pulled_at - self._asked_at))

    def run_in_pieces(
        self, runner: CpuRunner, capture: Capture, inputs: Sequence[torch.Tensor]
    ) -> Sequence[Any] | None:
        if capture.has_sparse_gradients:
            return None
        numbers = {at: self._numbers[id(item)] for at, item in enumerate(inputs) if id(item) in self._numbers}
        overlap, made = self._overlap(runner, capture, numbers), {numbers.get(at) for at, _ in capture.gradients}

        def has_gradient(number: int) -> bool:
            return self._pushes_early and (number in made or self._parameters[number].grad is not None)

        buckets = [action.subject for action in overlap.actions if action.kind is Kind.SEND]
        pushed = {bucket: list(filter(has_gradient, bucket)) for bucket in buckets}
        if self._pushes_early:
            self._announce([number for bucket in pushed.values() for number in bucket])
        call = OverlappedCall(overlap, inputs)
        work = {**call.work, LOSS: lambda _: self.catch_up(), PUSH: lambda bucket: self._push(pushed[bucket])}
        self.interpreter.perform(overlap.actions, work)
        return call.outputs()

    @preparing()
    def _overlap(self, runner: CpuRunner, capture: Capture, numbers: dict[int, int]) -> Overlap:
        key = tuple(numbers.items())
        if runner not in self._overlaps or self._overlaps[runner][0] != key:
            profiled = runner.profiled()
            sizes = [Weight(item.nbytes * (number in self._trained)) for number, item in enumerate(self._parameters)]
            graph, seconds, weights = profiled.graph, profiled.seconds, weights_in(profiled, capture, numbers, sizes)
            if not self._is_planned:
                self._order = pull_order(self.strategy.order, graph, seconds, weights, self._bytes_per_s or 1e9)
                self._is_planned = True
            check_rank_plan(plan := plan_worker(graph, seconds, weights, self._order))
            actions = plan.actions[0][len(self._order) :]  # The pulls have started before the program was found.
            gradients = inputs_among(numbers, (action.subject for action in actions if action.kind is Kind.SEND))
            self._overlaps[runner] = key, Overlap(profiled, capture, actions, gradients)
        return self._overlaps[runner][1]

    def _announce(self, weights: list[int]) -> None:
        settings = self.layout.settings()
        settled, restarted = self._is_planned or self._calls_settled > 1, self._by_server(self._restarted)
        for server, parts in enumerate(self._by_server(weights)):
            self.channels[server].send(Push(parts, settings, settled, restarted[server], self._norm_for_servers))
        self._restarted.clear()
        self._has_pushed = True

    def _push(self, weights: list[int]) -> None:
        for number in weights:
            gradient = self._parameters[number].grad
            assert gradient is not None
            if gradient.layout is not torch.strided:
                raise OpweaveError(f"{self.layout.name(self._parameters[number])} {SPARSE_REFUSED}.")
            for part in self.layout.parts_of[number]:
                self.channels[self.layout.parts[part].server].send_tensor(self.layout.slice_of(gradient, part), part)

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        self._require_unchanged()
        grad_norm, self.contents = None, None
        if not self._has_pushed:
            if max_norm is not None and self.strategy.asynchronous:
                grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, max_norm)
            weights = [number for number, parameter in enumerate(self._parameters) if parameter.grad is not None]
            self._announce(weights)
            self._push(weights)
        if self._norm_for_servers is not None:
            grad_norm = self._parameters[0].new_tensor(sum(map(self._answer_of, self.channels)) ** 0.5)
            for channel in self.channels:
                channel.send(grad_norm)
        answers: list[Updated] = [self._answer_of(channel) for channel in self.channels]
        for channel in self.channels:
            channel.finish_sending()
        self.staleness.add(sum(answer.staleness for answer in answers) / len(answers))
        self._settled = answers[0].settled
        self._has_pulled = self._has_pushed = self._is_whole = False
        return Applied(grad_norm, is_complete=True)

    def synchronize(self, closing: bool = False) -> None:
        with self.working():
            if not self.peers.connected and not self._is_whole:
                raise OpweaveError("The process group is gone. Call synchronize() or close() before destroying it.")
            if closing and self.peers.connected:
                self._load(closing=True)
                for channel in self.channels:
                    channel.say_last_words(None)
            else:
                self.make_whole()

    def make_whole(self) -> None:
        if not self._is_whole:
            self._load(closing=False)

    def _load(self, closing: bool) -> None:
        if self._targets:
            self._require_unchanged()
        buffers = {at: buffer.detach() for at, buffer in enumerate(self.setup.model.buffers())}
        for channel, restarted in zip(self.channels, self._by_server(self._restarted), strict=True):
            channel.send(Close(buffers, restarted) if closing else Fetch())
        with torch.inference_mode(False):
            self.layout.load([self._answer_of(channel) for channel in self.channels])
        for number in self._restarted:
            self.layout.owners[number].state.pop(self._parameters[number], None)
        self.stamp, self._is_whole = self.layout.stamp(), True
        self.contents = None if closing else Contents(self.layout)

    def on_use_between_calls(self) -> None:
        self.synchronize()

    def release(self) -> None:
        self._overlaps.clear()
        self._collectives.close()

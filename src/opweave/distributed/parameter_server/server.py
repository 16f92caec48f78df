"""A server's loop: a thread for each worker, and one lock round the weights."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opweave.core.errors import OpweaveWarning
from opweave.distributed.parameter_server.messages import Buffers, Close, Fetch, Pull, Push, State, Stop, Updated
from opweave.distributed.parameter_server.shard import Round, Shard
from opweave.distributed.parameter_server.turns import Turns
from opweave.runtime.comm.channel import Channel, ChannelDownError
from opweave.runtime.comm.faults import raised

CHANGED_ON_WORKER = (
    "was changed on a worker, but the servers hold the weights and would undo that. "
    "Load or change them on every rank, before serve() and the first call"
)
LATE_HOOKS = (
    "has step hooks or a replaced step() that the servers do not follow. "
    "Put them in place on every rank, before making the TrainStep"
)


class Staleness:
    def __init__(self) -> None:
        self.updates, self._total, self._most = 0, 0.0, 0.0

    def add(self, staleness: float) -> None:
        self.updates, self._total, self._most = self.updates + 1, self._total + staleness, max(self._most, staleness)

    def facts(self) -> dict[str, Any]:
        mean, most = (self._total / self.updates, self._most) if self.updates else (None, None)
        return {"pushes": self.updates, "mean_staleness": mean, "max_staleness": most}


def silence(error: ChannelDownError, timeout_s: float, role: str) -> str:
    if error.stalled:
        return f"rank {error.rank}, a {role}, stalled: nothing came within timeout_s={timeout_s:g}"
    return f"rank {error.rank}, a {role}, died or " + ("exited without close()" if role == "worker" else "hung up")


class _StoppedError(Exception):
    """Training is over for this worker."""


class Server:
    def __init__(
        self,
        shard: Shard,
        channels: Sequence[Channel],
        turns: Turns,
        asynchronous: bool,
        timeout_s: float,
        changed: bool,
        rank: int,
    ) -> None:
        """`changed` is whether this rank's model or optimizer was changed after the ranks joined."""
        self._shard, self._channels, self._asynchronous = shard, channels, asynchronous
        self._timeout_s, self._changed, self._rank = timeout_s, changed, rank
        self._turns = turns
        self._lock = threading.Condition()  # Guards the shard and everything below.
        self._round, self._rounds = Round(shard, len(channels)), 0
        self._first_buffers: tuple[int, Buffers] = (-1, {})  # With their round.
        self._closed: dict[int, Buffers] = {}
        self.lost: dict[int, str] = {}
        self.failure: str | None = None
        self.staleness = Staleness()

    def run(self) -> State:
        """Until every worker has closed or is lost."""
        threads = [threading.Thread(target=self._attend, args=(channel,), daemon=True) for channel in self._channels]
        for thread in threads:
            thread.start()
        warned = 0
        with self._lock:
            while not self._all_left():
                self._lock.wait(1.0)
                goes_on = self._asynchronous and not self.failure and len(self.lost) < len(self._channels)
                if not goes_on:
                    continue
                for reason in list(self.lost.values())[warned:]:
                    warned += 1
                    warnings.warn(f"Training goes on without a worker: {reason}.", OpweaveWarning, stacklevel=4)
        for thread in threads:
            thread.join()
        if not self._closed:
            self.failure = self.failure or next(iter(self.lost.values()))
        return self._state()

    def _all_left(self) -> bool:
        return len(self._closed.keys() | self.lost.keys()) == len(self._channels)

    def _state(self) -> State:
        with self._lock:
            is_final = bool(self._closed) and self._all_left()
            return State(self._shard.export(is_final), self._closed[min(self._closed)] if is_final else {})

    def _attend(self, channel: Channel) -> None:
        reason = None
        try:
            self._answer(channel)
        except ChannelDownError as error:
            reason = silence(error, self._timeout_s, "worker")
            with contextlib.suppress(ChannelDownError):
                if isinstance(message := channel.receive(), Stop):
                    reason = message.reason
        except _StoppedError as stop:
            reason = str(stop)
            channel.say_last_words(Stop(reason))
        except Exception as error:
            reason = self.failure = self.failure or raised(self._rank, error)
            channel.say_last_words(Stop(reason))
        if reason:
            channel.hang_up()
            with self._lock:
                self.lost.update({} if channel.rank in self._closed else {channel.rank: reason})
                self._lock.notify_all()

    def _answer(self, channel: Channel) -> None:
        # A worker pushes only once it has all that it pulled, so one space serves both ways.
        spaces = {number: torch.empty_like(weights) for number, weights in self._shard.weights.items()}
        pulled: dict[int, int] = {}
        pulled_bytes, held_s = 0, 0.0
        while True:
            match channel.receive():
                case Pull(parts, changed, buffers, took_s, hooks):
                    asked_at = time.perf_counter()
                    if took_s is not None:
                        self._turns.note_delivered(pulled_bytes, took_s - held_s)
                    if changed and not self._changed:
                        raise _StoppedError(f"the model or optimizer of rank {channel.rank} {CHANGED_ON_WORKER}")
                    self._require_hooks(channel.rank, hooks)
                    self._share_buffers(channel, buffers)
                    self._turns.wait_for_turn(pulled_bytes := sum(spaces[number].nbytes for number in parts))
                    held_s = time.perf_counter() - asked_at
                    with self._lock:
                        pulled = dict(self._shard.versions)
                        for number in parts:
                            spaces[number].copy_(self._shard.weights[number])
                    for number in parts:
                        channel.send_tensor(spaces[number], number)
                    channel.send_tensor(torch.zeros(1), len(self._shard.layout.parts))
                case Push() as push:
                    channel.send(self._take(channel, push, spaces, pulled))
                    channel.finish_sending()
                    self._turns.note_finished(pulled_bytes)
                case Fetch():
                    channel.send(self._state(), in_place=True)
                    channel.finish_sending()
                case Close(buffers, restarted):
                    with self._lock:
                        self._shard.restart(restarted)
                        self._closed[channel.rank] = buffers
                        self._lock.notify_all()
                    self._wait(channel, self._all_left, needs_all=False)
                    channel.send(self._state(), in_place=True)
                    channel.receive()  # Hanging up first could cut the state short.
                    return
                case Stop(reason):
                    raise _StoppedError(reason)

    def _require_hooks(self, worker: int, hooks: int) -> None:
        """`hooks` is how many that worker has."""
        own = self._shard.layout.hooks()
        if hooks > own or (own and self._shard.layout.is_spread):
            raise _StoppedError(f"the optimizer of rank {worker if hooks > own else self._rank} {LATE_HOOKS}")

    def _share_buffers(self, channel: Channel, buffers: Buffers | None) -> None:
        if channel is self._channels[0]:
            with self._lock:
                self._first_buffers = self._rounds, buffers or {}
                self._lock.notify_all()
        elif buffers is not None:
            self._wait(channel, lambda: self._first_buffers[0] == self._rounds, needs_all=True)
            channel.send(self._first_buffers[1])

    def _take(self, channel: Channel, push: Push, spaces: dict[int, torch.Tensor], pulled: dict[int, int]) -> Updated:
        arrivals = [channel.start_receive(spaces[number], number) for number in push.parts]
        with self._lock:
            this = Round(self._shard, 1) if self._asynchronous else self._round
            this.join(channel.rank, push)
        missed = 0
        for number, arrival in zip(push.parts, arrivals, strict=True):
            channel.wait(arrival)
            with self._lock:
                missed += self._shard.versions[number] - pulled.get(number, 0)
                this.add(channel.rank, number, spaces[number])
        if push.max_norm is not None:
            self._clip(channel, this, push.max_norm)
        with self._lock:
            if this.done and this is self._round:
                self._round, self._rounds = Round(self._shard, len(self._channels)), self._rounds + 1
                self._lock.notify_all()
            self.staleness.add(staleness := missed / max(len(push.parts), 1))
        self._wait(channel, lambda: this.done and this is not self._round, needs_all=not self._asynchronous)
        return Updated(staleness, all(other.settled for other in this.pushes.values()))

    def _clip(self, channel: Channel, this: Round, max_norm: float) -> None:
        """Each worker adds up the servers' squares, and the first answer to come lets the update go ahead."""
        with self._lock:
            self._lock.notify_all()
        self._wait(channel, lambda: this.squared_norm is not None, needs_all=True)
        channel.send(this.squared_norm)
        if isinstance(norm := channel.receive(), Stop):
            raise _StoppedError(norm.reason)
        with self._lock:
            this.finish_clipped(max_norm, norm)

    def _wait(self, channel: Channel, is_over: Callable[[], bool], needs_all: bool) -> None:
        def may_go() -> bool:
            if needs_all and not is_over() and not self.failure:
                closed = (
                    f"rank {rank} closed after {self._rounds} updates, while others went on" for rank in self._closed
                )
                self.failure = next(iter(self.lost.values()), None) or next(closed, None)
            return bool(self.failure) or is_over()

        while True:
            with self._lock:
                if self._lock.wait_for(may_go, min(self._timeout_s / 4, 60)):
                    break
            channel.send(None)
        if self.failure:
            raise _StoppedError(self.failure)

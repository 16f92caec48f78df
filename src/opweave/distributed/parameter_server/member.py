"""A rank of a parameter-server job; and the kind that serves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opweave.capture.optimizer_reach import OptimizerReach
from opweave.core.errors import OpweaveError
from opweave.distributed.guards.stale_weights import StaleWeightsGuard
from opweave.distributed.local import Applied, StepRequest
from opweave.distributed.parameter_server.contents import Contents
from opweave.distributed.parameter_server.layout import Layout
from opweave.distributed.parameter_server.messages import Stop
from opweave.distributed.parameter_server.server import Server, Staleness, silence
from opweave.distributed.parameter_server.shard import Shard
from opweave.distributed.parameter_server.turns import Turns, probe_rate
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import ParameterServer
from opweave.jit.outcome import Outcome
from opweave.runtime.comm.channel import Channel, ChannelDownError
from opweave.runtime.comm.faults import raised
from opweave.runtime.comm.peers import Peers


class Member(Ranks):
    """Each worker has a process group of its own with the servers, so that its failure closes no other's channels."""

    pairwise = has_servers = True

    def __init__(self, setup: Setup, strategy: ParameterServer, peers: Peers) -> None:
        reach = OptimizerReach(setup.optimizers if strategy.servers > 1 else (), setup.model)
        reason = next(filter(None, peers.gathered(reach.why_all_is_needed())), None)
        is_spread = strategy.servers > 1 and not reason
        self.strategy, self.layout = strategy, Layout(setup.model, setup.optimizers, strategy.servers, is_spread)
        tensors = (*setup.model.parameters(), *self.layout.parameters, *setup.model.buffers())
        super().__init__(setup, list({id(tensor): tensor for tensor in tensors}.values()), peers)
        if reason:
            self.give_up("spread the weights over the servers", reason, "the first server holds them all")
        self.stale_weights = StaleWeightsGuard(
            setup.model, setup.optimizers, self.on_use_between_calls, with_gradients=False
        )
        servers, rank = range(strategy.servers), peers.rank
        self.replica, self.replicas = max(rank - len(servers), 0), peers.size - len(servers)
        self.channels: list[Channel] = []
        for worker in range(strategy.servers, peers.size):
            if group := peers.subgroup([*servers, worker], setup.timeout_s):
                self.channels += [Channel(group, other) for other in (servers if rank == worker else [worker])]
        # One server may still be waiting for a stalled worker when another is done.
        among = peers.subgroup(list(servers), 2 * setup.timeout_s + 60) if len(servers) > 1 else None
        self.other_servers = [Channel(among, other) for other in servers if other != rank] if among else []
        self.staleness, self.stamp = Staleness(), self.layout.stamp()
        self.contents: Contents | None = Contents(self.layout)  # While a write could go unnoticed.
        try:
            share_bytes, workers = max(self.layout.bytes_by_server), peers.size - len(servers)
            self.bytes_per_s = (
                probe_rate(self.channels, self.is_server, share_bytes, workers) if workers > 1 else math.inf
            )
        except ChannelDownError as error:
            role = "worker" if self.is_server else "server"
            raise self.stop(silence(error, setup.timeout_s, role)) from error

    def has_changed_since_joining(self) -> bool:
        assert self.contents is not None
        _, edited = self.contents.changed_states()
        return self.layout.stamp() != self.stamp or bool(edited or self.contents.written_weights())

    def require_same_model(self) -> None:
        if self.model_watch.has_changed():
            raise OpweaveError(
                "Layers, weights or optimized parameters have been added or replaced, but a ParameterServer holds "
                "those that it was made with. Close the step on every rank, change the model, and make a new one."
            )

    def begin_flush(self) -> None:
        """The push says all that the servers need to know."""

    def abandon(self, error: BaseException) -> None:
        self.stop(raised(self.peers.rank, error))

    def stop(self, reason: str) -> OpweaveError:
        if not self.peers.failure:
            self.peers.failure = f"Training has stopped because {reason}."
            for channel in (*self.channels, *self.other_servers):
                channel.say_last_words(Stop(reason))
            for channel in (*self.channels, *self.other_servers):
                channel.hang_up()
        return OpweaveError(self.peers.failure)

    def close(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                self.abandon(error)
            elif not self.peers.failure:
                self.synchronize(closing=True)
        finally:
            self.stale_weights.disarm()
            self.peers.close(together=False)
            self.release()

    def facts(self) -> dict[str, Any]:
        return {
            "strategy": "ParameterServer",
            "schedule": self.strategy.order,
            "asynchronous": self.strategy.asynchronous,
            "is_server": self.is_server,
            "bytes_by_server": self.layout.bytes_by_server,
            **self.staleness.facts(),
        }


class Serving(Member):
    is_server = True
    _has_served = False
    _lost: Sequence[int] = ()

    @property
    def settled(self) -> bool:
        return True

    @property
    def is_whole(self) -> bool:
        return True

    def synchronize(self, closing: bool = False) -> None:
        with self.working():
            if closing and not self._has_served:
                self._has_served = True
                self._serve()

    def _serve(self) -> None:
        self.require_same_model()
        changed, timeout_s = self.has_changed_since_joining(), self.setup.timeout_s
        shard = Shard(self.layout, self.peers.rank, self.setup.local.has_executor)
        server = Server(
            shard,
            self.channels,
            Turns(self.bytes_per_s, len(self.channels)),
            self.strategy.asynchronous,
            timeout_s,
            changed,
            self.peers.rank,
        )
        self.staleness = server.staleness
        try:
            states = [server.run()]
        finally:
            shard.give_back()
            self._lost = sorted(server.lost)
        try:
            for channel in self.other_servers:
                channel.send(states[0], in_place=True)
            states += [channel.receive() for channel in self.other_servers]
            for state in states:
                if isinstance(state, Stop):
                    raise self.stop(state.reason)
            for channel in self.other_servers:
                channel.finish_sending()
        except ChannelDownError as error:
            raise self.stop(silence(error, timeout_s, "server")) from error
        self.layout.load(states)
        if server.failure:
            self.peers.failure = f"Training has stopped because {server.failure}."
            raise OpweaveError(f"{self.peers.failure} This rank has the servers' weights and optimizer state to save.")

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, updating: bool
    ) -> tuple[Any, Outcome]:
        raise OpweaveError(
            f"Rank {self.peers.rank} is a server, and takes no batches: `if step.is_server: step.serve()`."
        )

    def combine(self, max_norm: float | None, plain_update: bool) -> Applied:
        raise AssertionError("A server's calls never get this far.")

    def make_whole(self) -> None:
        """Serving ends with that."""

    def on_use_between_calls(self) -> None:
        """A server has no stale weights to guard."""

    def release(self) -> None:
        """There are no programs."""

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"lost_workers": list(self._lost)}

"""As under DDP, the first call or evaluation that follows an update starts from rank 0's buffers.

They are sent ahead, during the call before, so that a rank can evaluate with no help from rank 0. If rank 0's have
changed by the next call, it says so in the roll call, and sends them again.

With deferred updates the link is at its busiest just then, and waiting for the roll call would undo the gain. So each
rank checks its own buffers instead, and all must find the same changes.
"""

from collections.abc import Collection

import torch

from opweave.runtime.comm.broadcast import Broadcast
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import RollCall

SENDS_AGAIN = 1  # A flag of the roll call.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _is_only_written(owner: torch.nn.Module, name: str) -> bool:
    return owner.training and name in _STATISTICS and isinstance(owner, torch.nn.modules.batchnorm._NormBase)


def _buffer_of(owner: torch.nn.Module, name: str) -> torch.Tensor | None:
    try:
        return owner._buffers[name]
    except KeyError:  # A forward pass may delete its cache.
        return None


def buffers_affecting_results(model: torch.nn.Module) -> dict[int, torch.Tensor]:
    """By their position among the model's buffers."""
    read = {
        id(tensor)
        for owner in model.modules()
        for name, tensor in owner._buffers.items()
        if tensor is not None and not _is_only_written(owner, name)
    }
    return {at: buffer.detach() for at, buffer in enumerate(model.buffers() if read else ()) if id(buffer) in read}


class SharedBuffers:
    def __init__(self, model: torch.nn.Module, peers: Peers, ranks_own: Collection[str]) -> None:
        self._peers = peers
        self._places = [
            (owner, name)
            for prefix, owner in model.named_modules()
            for name, _ in owner._buffers.items()
            if f"{prefix}.{name}".lstrip(".") not in ranks_own
        ]
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[int] = []  # At the start of the call, when the roll call compares them.
        self._ahead: Broadcast | None = None
        self._sent: list[torch.Tensor] = []
        self._sending: Broadcast | None = None
        self._changed: set[int] = set()  # By id.
        self._each_rank_checks = self._has_evaluated = False

    def _current(self) -> list[torch.Tensor]:
        return [tensor for owner, name in self._places if (tensor := _buffer_of(owner, name)) is not None]

    def _are_those_sent(self) -> bool:
        return list(map(id, self.tensors)) == list(map(id, self._sent))

    def look(self) -> list[int]:
        """At the start of a call. Returns the changes that all ranks must agree on: those that can affect results."""
        self.tensors, self._changed = self._current(), set()
        self.sizes = list(map(torch.numel, self.tensors))
        if self._ahead and (self._each_rank_checks or self._peers.rank == 0):
            self._changed = {id(tensor) for tensor in self.tensors if tensor.numel()} - self._ahead.unchanged()
        if not (self._changed and self._each_rank_checks):
            return []
        return [
            number
            for number, (owner, name) in enumerate(self._places)
            if id(_buffer_of(owner, name)) in self._changed and not _is_only_written(owner, name)
        ]

    @property
    def flags(self) -> int:
        """For the roll call, after `look`."""
        is_outdated = self._ahead and self._peers.rank == 0 and (self._changed or not self._are_those_sent())
        return SENDS_AGAIN if is_outdated else 0

    def send_ahead(self, roll: RollCall, each_rank_checks: bool) -> None:
        """Once this call has finished changing them. Later calls do nothing."""
        if self._ahead is None and self.tensors:
            roll.confirm()
            self._sent = self._current()
            if list(map(torch.numel, self._sent)) != self.sizes:  # They may differ by rank, so stand-ins are sent.
                self._sent = [tensor.new_empty(size) for tensor, size in zip(self.tensors, self.sizes, strict=True)]
            self._ahead = Broadcast(self._peers, self._sent, source=0, keep_own=True)
            self._each_rank_checks, self._has_evaluated = each_rank_checks, False

    def take_for_evaluation(self) -> None:
        """One that has been changed here since then stays as it is."""
        if self._ahead and not self._has_evaluated and self._peers.rank:
            self._ahead.finish(skipped=set(map(id, self._sent)) - self._ahead.unchanged())
        self._has_evaluated = self._ahead is not None

    def share(self, roll: RollCall, outdated: bool) -> None:
        """`outdated` is whether `look` returned changes. Statistics that it passed over stay as they are."""
        if self._ahead and not self._each_rank_checks:
            outdated = bool(roll.ranks_with(SENDS_AGAIN) if self._peers.rank else self.flags)
        ahead, has_evaluated = self._ahead, self._has_evaluated
        self.drop_what_was_sent_ahead()
        if ahead and not outdated:
            if not (self._each_rank_checks or self._are_those_sent()):
                ahead.redirect(self.tensors)
            if not has_evaluated:
                ahead.finish(skipped=self._changed)
        elif self.tensors and self._peers.rank:
            roll.confirm()
            again = Broadcast(self._peers, self.tensors, source=0)
            again.finish(skipped=set(map(id, self.tensors)) if has_evaluated else ())
        elif self.tensors:  # Rank 0 need not wait for the others to arrive.
            self._sending = Broadcast(self._peers, self.tensors, source=0)

    def end_call(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending.wait()

    def finish_transfer(self) -> None:
        """Afterwards a rank may change its buffers alone, even if updates are deferred."""
        self._each_rank_checks = False
        if self._ahead:
            self._ahead.wait()

    def drop_what_was_sent_ahead(self) -> None:
        ahead, self._ahead, self._has_evaluated = self._ahead, None, False
        if ahead:
            ahead.wait()

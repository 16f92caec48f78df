"""As under DDP, each call that follows an update starts from rank 0's buffers.

With deferred updates the link is at its busiest just then, and waiting for a broadcast would undo the gain. So the
buffers are sent ahead, during the call before. Each rank then checks that its own have not changed since.
"""

import torch

from opweave.runtime.comm.broadcast import Broadcast
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import RollCall

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _is_only_written(owner: torch.nn.Module, name: str) -> bool:
    return owner.training and name in _STATISTICS and isinstance(owner, torch.nn.modules.batchnorm._NormBase)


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
    def __init__(self, model: torch.nn.Module, peers: Peers) -> None:
        self._peers = peers
        self._owners = [module for module in model.modules() if module._buffers]
        self.tensors: list[torch.Tensor] = []
        self._ahead: Broadcast | None = None
        self._sending: Broadcast | None = None
        self._changed: set[int] = set()  # By id.

    def look(self) -> list[int]:
        """At the start of a call. Returns which buffers that can affect results have changed since being sent ahead."""
        named = [(owner, *item) for owner in self._owners for item in owner._buffers.items() if item[1] is not None]
        self.tensors = [tensor for _, _, tensor in named if tensor is not None]
        self._changed = set(map(id, self.tensors)) - self._ahead.unchanged() if self._ahead else set()
        return [
            number
            for number, (owner, name, tensor) in enumerate(named if self._changed else ())
            if id(tensor) in self._changed and tensor is not None and tensor.numel()
            if not _is_only_written(owner, name)
        ]

    def send_ahead(self, roll: RollCall) -> None:
        """Once this call has finished changing them. Later calls do nothing."""
        if self._ahead is None and self.tensors:
            roll.confirm()
            self._ahead = Broadcast(self._peers, self.tensors, source=0, keep_own=True)

    def share(self, roll: RollCall, outdated: bool) -> None:
        """`outdated` is whether `look` found changes. Statistics that have changed here stay as they are."""
        if self._ahead and not outdated:
            self._ahead.finish(skipped=self._changed)
            self._ahead = None
            return
        self.drop_what_was_sent_ahead()
        if self.tensors and self._peers.rank:
            roll.confirm()
            Broadcast(self._peers, self.tensors, source=0).finish()
        elif self.tensors:  # Rank 0 need not wait for the others to arrive.
            self._sending = Broadcast(self._peers, self.tensors, source=0)

    def end_call(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending.wait()

    def drop_what_was_sent_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.wait()

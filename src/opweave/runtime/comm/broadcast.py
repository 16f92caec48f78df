"""One rank's tensors, on their way to all the others in a few large messages."""

from collections.abc import Collection, Iterator, Sequence

import torch
import torch.distributed as dist

from opweave.runtime.comm.peers import Peers

_MESSAGE_BYTES = 2**25


class Broadcast:
    def __init__(self, peers: Peers, tensors: Sequence[torch.Tensor], source: int, keep_own: bool = False) -> None:
        """With `keep_own`, each rank remembers its own values, for `unchanged`."""
        self._peers, self._receives = peers, peers.rank != source
        self._batches = list(_batches(tensors))
        self._own = [_flat(batch) for batch in self._batches] if keep_own or not self._receives else []
        self._flats = self._own
        if self._receives:
            self._flats = [batch[0].new_empty(sum(map(torch.numel, batch))) for batch in self._batches]
        with peers.communicating():
            sender = peers.members[source]
            self._works = [dist.broadcast(_bytes(flat), sender, peers.control, async_op=True) for flat in self._flats]

    def unchanged(self) -> set[int]:
        """The ids of the tensors that still have the values they had here."""
        same: set[int] = set()
        for batch, own in zip(self._batches, self._own, strict=True):
            if torch.equal(_bytes(_flat(batch)), _bytes(own)):
                same.update(map(id, batch))
            elif sum(sizes := [tensor.numel() for tensor in batch]) == len(own):
                pairs = zip(batch, own.split(sizes), strict=True)
                same.update(id(now) for now, was in pairs if torch.equal(_bytes(_flat([now])), _bytes(was)))
        return same

    def redirect(self, tensors: Sequence[torch.Tensor]) -> None:
        """They take the places of those that it was made with."""
        self._batches = list(_batches(tensors))

    def wait(self) -> None:
        self._peers.wait(*self._works)

    def finish(self, skipped: Collection[int] = ()) -> None:
        """Give this rank's tensors the source's values, except those whose id is `skipped`."""
        self.wait()
        if not self._receives:
            return
        with torch.no_grad():
            for batch, flat in zip(self._batches, self._flats, strict=True):
                for tensor, values in zip(batch, flat.split([tensor.numel() for tensor in batch]), strict=True):
                    if id(tensor) not in skipped:
                        tensor.copy_(values if tensor.dim() == 1 else values.view(tensor.shape))
        self._own = self._flats


def broadcast(peers: Peers, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
    """A message at a time, so that a whole model is never copied at once."""
    for batch in _batches(tensors):
        Broadcast(peers, batch, source).finish()


def _flat(batch: Sequence[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in batch])


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8)


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in kinds.values():
        first = size_bytes = 0
        for end, tensor in enumerate(alike, 1):
            size_bytes += tensor.nbytes
            if size_bytes >= _MESSAGE_BYTES or end == len(alike):
                yield alike[first:end]
                first, size_bytes = end, 0

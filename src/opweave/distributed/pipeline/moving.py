"""Moves tensors between ranks with their optimizer state, one at a time and into their final memory."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from opweave.distributed.state_gathering import Outline, empty_state_for, outline_of
from opweave.runtime.comm.peers import Peers

_TAG = 3


class Move(NamedTuple):
    number: int
    tensor: torch.Tensor
    before: Sequence[int]  # The ranks that hold it.
    after: Sequence[int]

    @property
    def receivers(self) -> list[int]:
        return [rank for rank in self.after if rank not in self.before]


def move_tensors(
    peers: Peers, moves: Sequence[Move], optimizers: Sequence[Optimizer], allocate: Callable[[int], None]
) -> Iterator[Move]:
    """Yields each move once it is made, so that those who lose the tensor can free it before the next."""
    yield from (move for move in moves if not move.receivers)
    if not (moves := [move for move in moves if move.receivers]):
        return
    own = {
        move.number: (position, outline_of(optimizer.state[move.tensor]))
        for move in moves
        for position, optimizer in enumerate(optimizers)
        if move.before[0] == peers.rank and move.tensor in optimizer.state
    }
    outlines = {number: outline for by_number in peers.gathered(own) for number, outline in by_number.items()}
    for move in _in_balanced_order(moves):
        position, outline = outlines.get(move.number, (0, {}))
        states, keys = optimizers[position].state, [key for key, value in outline.items() if type(value) is Outline]
        if peers.rank == move.before[0]:
            for tensor in (move.tensor, *(states[move.tensor][key] for key in keys)):
                _send(peers, tensor, move.receivers)
        elif peers.rank in move.receivers:
            allocate(move.number)
            if outline:
                states[move.tensor] = outline | {key: empty_state_for(move.tensor, outline[key]) for key in keys}
            for tensor in (move.tensor, *(states[move.tensor][key] for key in keys)):
                _receive(peers, tensor, move.before[0])
        yield move


def _in_balanced_order(moves: Sequence[Move]) -> Iterator[Move]:
    """Whoever has gained least receives next, so that no rank holds much of its old share beside its new one."""
    waiting: dict[int, deque[Move]] = defaultdict(deque)
    for move in moves:
        waiting[move.receivers[0]].append(move)
    gained_bytes: dict[int, int] = defaultdict(int)
    while waiting:
        receiver = min(waiting, key=gained_bytes.__getitem__)
        yield (move := waiting[receiver].popleft())
        if not waiting[receiver]:
            del waiting[receiver]
        for rank in set(move.before) ^ set(move.after):
            gained_bytes[rank] += move.tensor.nbytes if rank in move.after else -move.tensor.nbytes


def _send(peers: Peers, tensor: torch.Tensor, receivers: Sequence[int]) -> None:
    if tensor.numel():
        values = tensor.detach().contiguous()
        peers.wait(*[peers.start_send(values, rank, _TAG) for rank in receivers])


def _receive(peers: Peers, tensor: torch.Tensor, sender: int) -> None:
    if tensor.numel():
        values = tensor.detach().contiguous()
        peers.wait(peers.start_receive(values, sender, _TAG))
        tensor.detach().copy_(values)  # It does nothing if they are one.

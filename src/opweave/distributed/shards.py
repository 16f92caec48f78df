"""Which ranks hold each of the model's tensors. The others free it, and its optimizer state, until all is gathered."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from opweave.distributed.state_gathering import gathered_states
from opweave.runtime.comm.broadcast import broadcast
from opweave.runtime.comm.bucket import Stretch, gradient_strides
from opweave.runtime.comm.peers import Peers

_FIRST_TAG = 16


class Shards:
    def __init__(self, peers: Peers, tensors: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]) -> None:
        """Tensors are known by their position in `tensors`."""
        self.tensors, self._peers, self._optimizers = tensors, peers, optimizers
        self.numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.holders: dict[int, tuple[int, ...]] = {}  # Every rank holds what is not here.
        self.contributors: dict[int, set[int]] = {}  # The ranks with a part of each gradient.
        self._freed: dict[int, tuple[tuple[int, ...], torch.Tensor]] = {}  # Its strides, and what stands in for it.

    def keep_only(self, needed: Mapping[int, set[int]], written: set[int]) -> None:
        """`needed` gives the ranks that are about to use each tensor; `written` are those that they change."""
        if any(
            not ranks.issubset(held) or (number in written and len(held) > 1)
            for number, ranks in needed.items()
            if (held := self.holders.get(number))
        ):
            self.gather()
        for number in needed.keys() - self.holders.keys():
            self.holders[number], tensor = tuple(sorted(needed[number])), self.tensors[number]
            if self._peers.rank in needed[number]:
                continue
            for optimizer in self._optimizers:
                optimizer.state.pop(tensor, None)
            if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                # Reading it by mistake gives NaN, where an empty storage would crash.
                self._freed[number] = tensor.stride(), tensor.new_full((), torch.nan).expand(tensor.shape)
                tensor.data = self._freed[number][1]

    @contextmanager
    def with_usual_strides(self, zeroed: bool = False) -> Iterator[None]:
        """For Dynamo's guards. Unless it is `zeroed`, the memory is never touched, so it is not made resident."""
        self._allocate()
        if zeroed:
            for number in self._freed:
                self.tensors[number].data.zero_()
        try:
            yield
        finally:
            for number, (_, stand_in) in self._freed.items():
                self.tensors[number].data = stand_in

    def _allocate(self) -> None:
        for number, (strides, stand_in) in self._freed.items():
            self.tensors[number].data = stand_in.new_empty_strided(stand_in.shape, strides)

    def gather(self) -> None:
        self._allocate()
        for source in range(self._peers.size if self.holders else 0):
            numbers = sorted(number for number, ranks in self.holders.items() if ranks[0] == source)
            broadcast(self._peers, [self.tensors[number] for number in numbers], source)
        held = [(ranks[0], self.tensors[number]) for number, ranks in sorted(self.holders.items())]
        parts = [(rank, Stretch(tensor, 0, tensor.numel())) for rank, tensor in held]
        for optimizer in self._optimizers if held else ():
            states = optimizer.state
            own = {
                at: states[tensor]
                for at, (rank, tensor) in enumerate(held)
                if rank == self._peers.rank and tensor in states
            }
            states.update(gathered_states(self._peers, parts, own))
        self.holders, self._freed = {}, {}

    def sum_gradients(self, trained: set[int]) -> None:
        """Give each holder the sum of a gradient's parts, added in one order so that their weights stay equal."""
        peers, works, parts_of = self._peers, [], {}
        for number in sorted(trained & self.contributors.keys()):
            tensor, senders, holders = self.tensors[number], sorted(self.contributors[number]), self._holders_of(number)
            if list(holders) == senders and len(senders) == 1:
                continue
            if peers.rank in senders:
                assert tensor.grad is not None
                own, tensor.grad = tensor.grad.contiguous(), None
                works += [peers.start_send(own, rank, _FIRST_TAG + number) for rank in holders if rank != peers.rank]
            if peers.rank in holders:
                parts = parts_of[number] = [
                    own if rank == peers.rank else tensor.new_empty(tensor.shape) for rank in senders
                ]
                others = ((rank, part) for rank, part in zip(senders, parts, strict=True) if rank != peers.rank)
                works += [peers.start_receive(part, rank, _FIRST_TAG + number) for rank, part in others]
        peers.wait(*works)
        for number, (total, *others_parts) in parts_of.items():
            tensor = self.tensors[number]
            for part in others_parts:
                total.add_(part)
            strides = gradient_strides(tensor)
            tensor.grad = (
                total if total.stride() == strides else total.new_empty_strided(total.shape, strides).copy_(total)
            )
        self.contributors = {}

    def clip(self, parameters: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
        """One norm over all ranks, in which a shared weight counts once."""
        counted = [
            parameter.grad
            for parameter in parameters
            if parameter.grad is not None and self._holders_of(self.numbers[id(parameter)])[0] == self._peers.rank
        ]
        (squares,) = self._peers.summed([float(torch.nn.utils.get_total_norm(counted)) ** 2])
        norm = parameters[0].new_tensor(squares**0.5)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    def _holders_of(self, number: int) -> Sequence[int]:
        return self.holders.get(number) or range(self._peers.size)

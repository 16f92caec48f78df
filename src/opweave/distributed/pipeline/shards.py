"""Which ranks hold each of the model's tensors. The others free it, and its optimizer state, until it moves to them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from opweave.capture.record.hollow import HollowMemory
from opweave.distributed.holdings import Holdings
from opweave.distributed.meta_weights import MetaWeights
from opweave.distributed.pipeline.moving import Move, move_tensors
from opweave.machine.heap import release_malloc_memory
from opweave.runtime.comm.bucket import gradient_strides
from opweave.runtime.comm.peers import Peers

_FIRST_TAG = 16
Holders = dict[int, tuple[int, ...]]


class Shards:
    def __init__(self, peers: Peers, tensors: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]) -> None:
        """Tensors are known by their position in `tensors`."""
        self.tensors, self._peers, self._optimizers = tensors, peers, optimizers
        self.numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self.holders: Holders = {}  # Every rank holds what is not here. It is replaced, never changed.
        self.contributors: dict[int, set[int]] = {}  # The ranks with a part of each gradient.
        self.has_stray_gradients = False  # Tensors have moved since their gradients began to accumulate.
        self.hollows = HollowMemory()
        self._even = _even_shares(tensors, peers.size)
        self._placed: set[int] = set()  # Those that are where a training program wanted them.
        self._freed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # What stands in for it: in calls, and between.

    def holders_of(self, number: int) -> Sequence[int]:
        return self.holders.get(number) or range(self._peers.size)

    def home_of(self, number: int) -> Sequence[int] | None:
        """Where work on it belongs, if anywhere."""
        return self.holders.get(number) or self._even.get(number)

    def is_absent(self, tensor: torch.Tensor) -> bool:
        return self.numbers.get(id(tensor)) in self._freed

    def absent(self) -> list[torch.Tensor]:
        return [self.tensors[number] for number in self._freed]

    def holdings(self) -> Holdings:
        """For a checkpoint. Ranks count within the pipeline, and the first pipeline writes."""
        holders = {self.tensors[number]: ranks for number, ranks in self.holders.items()}
        absent = {tensor for tensor, ranks in holders.items() if self._peers.rank not in ranks}
        writers = {tensor: ranks[0] for tensor, ranks in holders.items()}
        return Holdings(self._peers.members[self._peers.rank], absent, writers)

    def read(self, weights: MetaWeights) -> None:
        """No cut is known yet, so each rank reads an even share."""
        self.holders = {number: ranks for number, ranks in self._even.items() if self.tensors[number].is_meta}
        for tensor in weights.sources:
            if self._peers.rank in self.holders_of(number := self.numbers[id(tensor)]):
                weights.read(tensor)
            else:
                weights.replace(tensor, self.hollows.tensor(tensor.dtype, tensor.shape, tensor.stride()))
                self._free(number)

    def spread(self) -> None:
        """Parameters that every rank holds go to an even share."""
        self.move({number: ranks for number, ranks in self._even.items() if number not in self.holders})

    def _changes_for(self, needed: Mapping[int, set[int]], written: Collection[int], training: bool) -> Holders:
        """`needed` gives the ranks that are about to use each tensor; `written` are those that they change."""
        changes = {}
        for number, ranks in needed.items():
            held = set(self.holders_of(number))
            is_decisive = number in written or (training and not (number in self._placed and ranks <= held))
            if (wanted := ranks if is_decisive else ranks | held) != held:
                changes[number] = tuple(sorted(wanted))
        return changes

    def would_change(self, needed: Mapping[int, set[int]], written: Collection[int], training: bool) -> bool:
        is_new = training and not self._placed.issuperset(needed)
        return is_new or bool(self._changes_for(needed, written, training))

    def place(self, needed: Mapping[int, set[int]], written: Collection[int], training: bool) -> None:
        self.move(changes := self._changes_for(needed, written, training))
        if training:
            self._placed.update(needed)
        else:  # What an evaluation has borrowed goes again.
            self._placed.difference_update(changes)

    def gather(self) -> None:
        self.move(dict.fromkeys(self.holders, tuple(range(self._peers.size))))
        self._placed.clear()

    def move(self, changes: Holders) -> None:
        """Every rank calls it, with the same new holders."""
        if not changes:
            return
        rank, everyone = self._peers.rank, tuple(range(self._peers.size))
        moves = [
            Move(number, self.tensors[number], self.holders_of(number), changes[number]) for number in sorted(changes)
        ]
        for move in move_tensors(self._peers, moves, self._optimizers, self._allocate):
            if rank in move.before and rank not in move.after:
                self._free(move.number)
        self.holders = {number: ranks for number, ranks in (self.holders | changes).items() if ranks != everyone}
        self.has_stray_gradients |= bool(self.contributors)
        release_malloc_memory()

    def _allocate(self, number: int) -> None:
        if number in self._freed:
            hollow, _ = self._freed.pop(number)
            self.tensors[number].data = hollow.new_empty_strided(hollow.shape, hollow.stride())

    def _free(self, number: int) -> None:
        tensor = self.tensors[number]
        for optimizer in self._optimizers:
            optimizer.state.pop(tensor, None)
        if _can_be_freed(tensor):
            # Reading it by mistake gives NaN, where an empty storage would crash.
            unreadable = tensor.new_full((), torch.nan).expand(tensor.shape)
            self._freed[number] = self.hollows.tensor(tensor.dtype, tensor.shape, tensor.stride()), unreadable
            tensor.data = unreadable

    @contextmanager
    def with_usual_strides(self) -> Iterator[None]:
        """For Dynamo's guards, and for recordings: meanwhile the freed tensors are hollow."""
        for number, (hollow, _) in self._freed.items():
            self.tensors[number].data = hollow
        try:
            yield
        finally:
            for number, (_, unreadable) in self._freed.items():
                self.tensors[number].data = unreadable

    def sum_gradients(self, trained: set[int]) -> None:
        """Give each holder the sum of a gradient's parts, added in one order so that their weights stay equal."""
        peers, works, parts_of = self._peers, [], {}
        for number in sorted(trained & self.contributors.keys()):
            tensor, senders, holders = self.tensors[number], sorted(self.contributors[number]), self.holders_of(number)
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
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self.contributors, self.has_stray_gradients = {}, False

    def clip(self, parameters: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
        """One norm over all ranks, in which a shared weight counts once."""
        counted = [
            parameter.grad
            for parameter in parameters
            if parameter.grad is not None and self.holders_of(self.numbers[id(parameter)])[0] == self._peers.rank
        ]
        (squares,) = self._peers.summed([float(torch.nn.utils.get_total_norm(counted)) ** 2])
        norm = parameters[0].new_tensor(squares**0.5)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm


def _can_be_freed(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()


def _even_shares(tensors: Sequence[torch.Tensor], size: int) -> Holders:
    """Consecutive parameters, by their bytes. A vector stays with the tensor before it, whose bias it may be."""
    parameters = {number: tensor for number, tensor in enumerate(tensors) if _can_be_freed(tensor)}
    share_bytes = sum(tensor.nbytes for tensor in parameters.values()) // size + 1
    shares: Holders = {}
    rank = before_bytes = 0
    for number, tensor in parameters.items():
        if tensor.dim() > 1:
            rank = (before_bytes + tensor.nbytes // 2) // share_bytes
        shares[number] = (rank,)
        before_bytes += tensor.nbytes
    return shares if size > 1 else {}

"""`shard_optimizer`: each rank keeps the state of its share of the weights, updates that, and sends it on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import OptimizerView, mark_stepped, treats_elements_apart
from opweave.core.errors import OpweaveError
from opweave.distributed.data_parallel.averaging import Averaging
from opweave.distributed.holdings import Holdings
from opweave.distributed.interpreter import Finish
from opweave.distributed.state_gathering import gathered_states
from opweave.planners.data_parallel import BucketPlan
from opweave.planners.parameter_server import spread_weights
from opweave.runtime.comm.bucket import Bucket, Stretch, elements_of, gradient_strides
from opweave.runtime.comm.collectives import Collectives
from opweave.runtime.comm.peers import Peers
from opweave.runtime.updates import native_update, parameters_of, step_only, step_optimizers

_GRADIENT = "\0gradient"  # It is gathered like a part of the state.


class OptimizerShare:
    """Between updates the optimizers list their own parameters, and have this rank's part of each one's state."""

    def __init__(self, peers: Peers, parameters: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]) -> None:
        self._peers, self.optimizers = peers, optimizers
        self._owners = {parameter: optimizer for optimizer in optimizers for parameter in parameters_of([optimizer])}
        parameters = [parameter for parameter in parameters if parameter in self._owners]
        for parameter in parameters:
            if parameter.stride() != gradient_strides(parameter):
                raise OpweaveError(
                    f"shard_optimizer needs dense parameters; one of shape {tuple(parameter.shape)} is not."
                )
        may_split = [treats_elements_apart(self._owners[parameter]) for parameter in parameters]
        sizes = [parameter.numel() for parameter in parameters], [parameter.itemsize for parameter in parameters]
        self.parts = [
            (rank, Stretch(parameters[number], start, stop))
            for number, rank, start, stop in spread_weights(*sizes, peers.size, may_split)
        ]
        self.parts_of: dict[torch.Tensor, list[tuple[int, Stretch]]] = defaultdict(list)
        for part in self.parts:
            self.parts_of[part[1].parameter].append(part)
        self._own = {
            stretch.parameter: number for number, (rank, stretch) in enumerate(self.parts) if rank == peers.rank
        }
        self.tensors: dict[torch.Tensor, torch.Tensor] = {}  # By parameter: what its optimizer updates on this rank.
        self._gradients: dict[int, torch.Tensor] = {}  # By part.
        self._elsewhere = [parameter for parameter in self.parts_of if parameter not in self._own]
        self._split = [parameter for parameter in self._own if self._is_split(parameter)]
        # A stretch counts elements in the order of memory.
        self._strides = {parameter: parameter.stride() for parameter in self.parts_of if self._is_split(parameter)}
        self.is_whole = True

    def has_other_layouts(self) -> bool:
        return list(map(torch.Tensor.stride, self._strides)) != list(self._strides.values())

    def _stretch_of(self, parameter: torch.Tensor) -> Stretch:
        return self.parts[self._own[parameter]][1]

    def _is_split(self, parameter: torch.Tensor) -> bool:
        return len(self.parts_of[parameter]) > 1

    def share_out(self) -> None:
        """Also what the user has put into the state since the last time."""
        self.is_whole = False
        for parameter in self._elsewhere:
            self._owners[parameter].state.pop(parameter, None)
        for parameter in self._split:
            state = self._owners[parameter].state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                    state[key] = elements_of(value, self._stretch_of(parameter)).clone()

    @contextmanager
    def in_optimizers(self) -> Iterator[None]:
        """Meanwhile they list this rank's `tensors` instead. A parameter that is not shared out stays."""
        self.share_out()
        self.tensors = {parameter: parameter for parameter in self._own}
        for parameter in self._split:
            self.tensors[parameter] = torch.nn.Parameter(elements_of(parameter, self._stretch_of(parameter)))
            _move_state(self._owners[parameter], parameter, self.tensors[parameter])
        groups = [(group, group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]
        for group, members in groups:
            group["params"] = [
                self.tensors.get(item, item) for item in members if item in self.tensors or item not in self.parts_of
            ]
        try:
            yield
        finally:
            for group, members in groups:
                group["params"] = members
            for parameter in self._split:
                _move_state(self._owners[parameter], self.tensors[parameter], parameter)
            for tensor in self.tensors.values():
                tensor.grad = None

    def holdings(self) -> Holdings:
        """For a checkpoint."""
        self.share_out()
        holders = {parameter: {rank for rank, _ in parts} for parameter, parts in self.parts_of.items()}
        stretches = {parameter: self._stretch_of(parameter) for parameter in self._split}
        return Holdings(self._peers.rank, state_holders=holders, stretches=stretches)

    def keep_gradient(self, parameter: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        """Returns it in the shape of what the optimizer updates."""
        gradient = mean if self._is_split(parameter) else mean.as_strided(parameter.shape, parameter.stride())
        self._gradients[self._own[parameter]] = gradient
        return gradient

    def drop_gradients(self) -> None:
        self._gradients.clear()

    def gather(self, with_gradients: bool) -> None:
        """Every rank calls it."""
        if self.is_whole:
            return
        self.share_out()
        own = {number: dict(self._owners[item].state.pop(item, {})) for item, number in self._own.items()}
        for number, gradient in self._gradients.items() if with_gradients else ():
            own[number][_GRADIENT] = gradient
        for parameter, state in gathered_states(self._peers, self.parts, own).items():
            if (strides := self._strides.get(parameter, parameter.stride())) != parameter.stride():
                state.update({key: _laid_out_anew(value, strides) for key, value in state.items()})
            if _GRADIENT in state:
                parameter.grad = state.pop(_GRADIENT)
            if state:
                self._owners[parameter].state[parameter] = state
        self._gradients, self.tensors, self.is_whole = {}, {}, True


def _laid_out_anew(value: Any, earlier_strides: Sequence[int]) -> Any:
    """Its elements are in the order that those strides gave them."""
    if not (isinstance(value, torch.Tensor) and value.dim()):
        return value
    return torch.empty_like(value).copy_(value.as_strided(value.shape, earlier_strides))


def _move_state(optimizer: Optimizer, source: torch.Tensor, target: torch.Tensor) -> None:
    if state := optimizer.state.pop(source, None):
        optimizer.state[target] = state


class ShardedUpdate(Averaging):
    """Its updates need `share.in_optimizers()`."""

    def __init__(
        self, collectives: Collectives, parameters: Sequence[torch.Tensor], exchange: BucketPlan, share: OptimizerShare
    ) -> None:
        super().__init__(collectives, parameters, exchange)
        self._share = share
        self._shares: list[list[list[Stretch]]] = []  # By bucket and rank.
        self._view: OptimizerView | None = None
        self._max_norm: float | None = None
        self._has_kernel = False
        self.grad_norm: torch.Tensor | None = None

    def _shares_of(self, members: Sequence[torch.Tensor]) -> list[list[Stretch]]:
        self._shares.append([[] for _ in range(self._collectives.peers.size)])
        for parameter in members:
            for rank, stretch in self._share.parts_of.get(parameter, ()):
                self._shares[-1][rank].append(stretch)
        # No optimizer here has these, so every rank gets their whole gradients.
        others = [Stretch(item, 0, item.numel()) for item in members if item not in self._share.parts_of]
        return [share + others for share in self._shares[-1]]

    def _take_means(self, bucket: Bucket) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each parameter that this rank updates, with the gradient of its part."""
        taken = []
        for (parameter, _, _), mean in zip(bucket.own, bucket.means(), strict=True):
            if mean is not None and parameter in self._share.parts_of:
                taken.append((parameter, self._share.keep_gradient(parameter, mean)))
            elif mean is not None:
                parameter.grad = mean.as_strided(parameter.shape, gradient_strides(parameter))
        return taken

    def prepare(self, max_norm: float | None, has_kernel: bool) -> bool:
        """Returns whether each bucket can be updated as it arrives."""
        optimizers, self._max_norm, self._has_kernel = self._share.optimizers, max_norm, has_kernel
        view = OptimizerView(optimizers)
        is_native = has_kernel and max_norm is None and view.are_all_native
        tensors = self._share.tensors.values()
        if is_native and all(tensor.is_cpu and view.update_of(tensor) for tensor in tensors):
            self._view = view if all(parameter.grad is None for parameter in parameters_of(optimizers)) else None
        return self._view is not None

    def make_whole_instead(self) -> None:
        """Every rank gets all the mean gradients and all the state, and no weight changes."""
        for bucket in filter(None, self.buckets):
            self._take_means(bucket)
        self._share.share_out()
        self._share.gather(with_gradients=True)

    def update(self, position: int) -> None:
        bucket, share = self.buckets[position], self._share
        assert bucket is not None
        for parameter, gradient in self._take_means(bucket):
            self._apply(share.tensors[parameter], gradient)
        self.buckets[position] = None
        is_last = position == len(self.buckets) - 1
        if is_last and self._view:
            for optimizer in share.optimizers:
                mark_stepped(optimizer)
        elif is_last:
            self._clip()
            step_optimizers(share.optimizers, self._has_kernel)

    def _apply(self, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
        if self._view is None:
            tensor.grad = gradient
        elif update := native_update(tensor, gradient, self._view):
            update()
        else:  # The kernel has refused this one after all, and its bucket is about to be gathered.
            step_only(self._share.optimizers, [(tensor, gradient)])

    def _clip(self) -> None:
        if self._max_norm is None:
            return
        tensors, shared = parameters_of(self._share.optimizers), set(self._share.tensors.values())
        parts = [tensor.grad for tensor in tensors if tensor.grad is not None and tensor in shared]
        private = [tensor.grad for tensor in tensors if tensor.grad is not None and tensor not in shared]
        (squares,) = self._collectives.peers.summed([float(torch.nn.utils.get_total_norm(parts)) ** 2])
        norm = (squares + float(torch.nn.utils.get_total_norm(private)) ** 2) ** 0.5
        self.grad_norm = self._parameters[0].new_tensor(norm)
        torch.nn.utils.clip_grads_with_norm_(tensors, self._max_norm, self.grad_norm)

    def start_gather(self, position: int) -> Finish:
        shares, rank = self._shares[position], self._collectives.peers.rank
        members = [self._parameters[number] for number in self.exchange.buckets[position]]
        counts = [sum(stop - start for _, start, stop in share) for share in shares]
        own = self._collectives.space(members[0], counts[rank], max(counts))
        if shares[rank]:
            torch.cat([elements_of(stretch.parameter, stretch) for stretch in shares[rank]], out=own)

        def deliver(other: int, flat: torch.Tensor) -> None:
            parts = flat.split([stop - start for _, start, stop in shares[other]]) if shares[other] else ()
            for stretch, part in zip(shares[other], parts, strict=True):
                elements_of(stretch.parameter, stretch).copy_(part)

        return self._collectives.start_gather(own, counts, deliver)

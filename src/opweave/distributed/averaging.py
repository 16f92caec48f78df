"""The all-reduces of one update, and the updates that follow them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import OptimizerView, why_not_native
from opweave.core.errors import OpweaveError
from opweave.planners.data_parallel import BucketPlan
from opweave.runtime.comm.bucket import Bucket
from opweave.runtime.comm.peers import Peers
from opweave.runtime.comm.roll_call import RollCall
from opweave.runtime.updates import native_update, parameters_of


class Averaging:
    """Every rank sends every bucket, in the exchange's order, however it came by its gradients."""

    def __init__(
        self,
        peers: Peers,
        parameters: Sequence[torch.Tensor],
        exchange: BucketPlan,
        roll: RollCall | None,
        native: bool,
    ) -> None:
        self.exchange = exchange
        self._peers, self._parameters, self._roll, self._native = peers, parameters, roll, native
        self._ready: set[int] = set()
        self._sent: list[Bucket | None] = []  # None once it is applied.
        self._applied = 0
        self._updates: dict[int, Callable[[], None] | None] = {}  # By the parameter's id.

    def ready(self, *positions: int) -> None:
        """These buckets' gradients are complete."""
        self._ready.update(positions)
        while len(self._sent) in self._ready:
            if self._roll:
                self._roll.confirm()
            members = [self._parameters[number] for number in self.exchange.buckets[len(self._sent)]]
            self._sent.append(Bucket(members, self._peers, self._native))

    def prepare_updates(self, optimizers: Sequence[Optimizer]) -> bool:
        """Fix each update with this step's settings. False if any must be left to an optimizer's own `step()`."""
        if not self._native or any(map(why_not_native, optimizers)):
            return False
        view, updates = OptimizerView(optimizers), {}
        for bucket in filter(None, self._sent):
            for position, parameter in enumerate(bucket.parameters):
                updates[id(parameter)] = native_update(parameter, bucket.gradients[position], view)
                if updates[id(parameter)] is None and bucket.means()[position] is not None:
                    return False
        if any(parameter.grad is not None for parameter in parameters_of(optimizers)):
            return False  # It is not the model's, so it is this rank's alone.
        self._updates = updates
        return True

    def apply(self, count: int, keep_gradients: bool) -> None:
        """Wait for the first buckets, and make their prepared updates."""
        for position in range(self._applied, min(count, len(self._sent))):
            bucket = self._sent[position]
            assert bucket is not None
            for parameter, gradient in zip(bucket.parameters, bucket.means(), strict=True):
                update = self._updates.pop(id(parameter), None)
                if update and gradient is not None:
                    update()
                if keep_gradients:
                    parameter.grad = gradient
            self._sent[position], self._applied = None, position + 1

    @contextmanager
    def following_autograd(self, trusted: bool) -> Iterator[list[int]]:
        """Count how often each gradient is accumulated; if that was always once, send buckets as they fill."""
        counts = [0] * len(self._parameters)
        missing = [len(bucket) for bucket in self.exchange.buckets]

        def accumulated(position: int, number: int, _: torch.Tensor) -> None:
            counts[number] += 1
            missing[position] -= counts[number] == 1
            if position < len(self._sent):
                raise OpweaveError("A gradient grew after it had been sent: this step runs more backward passes.")
            if trusted and not missing[position]:
                self.ready(position)

        handles = [
            self._parameters[number].register_post_accumulate_grad_hook(partial(accumulated, position, number))
            for position, bucket in enumerate(self.exchange.buckets)
            for number in bucket
        ]
        try:
            yield counts
        finally:
            for handle in handles:
                handle.remove()

"""The work of one data-parallel update in which every rank updates every weight."""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import OptimizerView, why_not_native
from opweave.distributed.interpreter import Finish
from opweave.planners.data_parallel import BucketPlan
from opweave.runtime.comm.bucket import Bucket, Stretch, gradient_strides
from opweave.runtime.comm.collectives import Collectives
from opweave.runtime.updates import later_update, parameters_of


class Averaging:
    def __init__(self, collectives: Collectives, parameters: Sequence[torch.Tensor], exchange: BucketPlan) -> None:
        self.exchange, self._collectives, self._parameters = exchange, collectives, parameters
        self.buckets: list[Bucket | None] = []  # Those that have been sent. None once it is applied.
        self.keeps_gradients = True
        self._updates: dict[int, Callable[[torch.Tensor], None] | None] = {}  # By the parameter's id.

    def start_reduce(self, position: int) -> Finish:
        members = [self._parameters[number] for number in self.exchange.buckets[position]]
        self.buckets.append(bucket := Bucket(members[0], self._shares_of(members), self._collectives))
        return bucket.means

    def _shares_of(self, members: Sequence[torch.Tensor]) -> list[list[Stretch]]:
        return [[Stretch(parameter, 0, parameter.numel()) for parameter in members]]

    def prepare_updates(self, optimizers: Sequence[Optimizer]) -> bool:
        """Fix each update with this step's settings. False if any must be left to an optimizer's own `step()`."""
        if any(map(why_not_native, optimizers)):
            return False
        view, updates = OptimizerView(optimizers), {}
        for bucket in filter(None, self.buckets):
            for position, (parameter, _, _) in enumerate(bucket.own):
                updates[id(parameter)] = update = later_update(parameter, view)
                if update is None and (bucket.has_all or bucket.means()[position] is not None):
                    return False
        if any(parameter.grad is not None for parameter in parameters_of(optimizers)):
            return False  # It is not the model's, so it is this rank's alone.
        self._updates = updates
        return True

    def update(self, position: int) -> None:
        """Makes the bucket's prepared updates, once."""
        if (bucket := self.buckets[position]) is None:
            return
        for (parameter, _, _), mean in zip(bucket.own, bucket.means(), strict=True):
            gradient = None if mean is None else mean.as_strided(parameter.shape, gradient_strides(parameter))
            update = self._updates.pop(id(parameter), None)
            if update and gradient is not None:
                update(gradient)
            if self.keeps_gradients:
                parameter.grad = gradient
        self.buckets[position] = None

"""The work of one data-parallel update in which every rank updates every weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.optimizer_reader import OptimizerReader
from opweave.capture.optimizers import OptimizerView
from opweave.distributed.interpreter import Finish
from opweave.planners.data_parallel import BucketPlan
from opweave.runtime.comm.bucket import Bucket, Stretch, gradient_strides
from opweave.runtime.comm.collectives import Collectives
from opweave.runtime.updates import kernel_update_of, parameters_of

_NO_KIND, _NO_STATE = (-1, -1), (None,) * 4


class BucketUpdate:
    """The arguments for the executor's update of one bucket."""

    def __init__(self, parameters: Sequence[torch.Tensor], view: OptimizerView) -> None:
        updates = [kernel_update_of(view, parameter, None) for parameter in parameters]
        self.parameters = parameters
        self.without_kernel = [position for position, update in enumerate(updates) if update is None]
        self.state = [tensor for update in updates for tensor in (update.state if update else _NO_STATE)]
        self.kinds = [number for update in updates for number in (update.kind[:2] if update else _NO_KIND)]


class BucketUpdates:
    """It looks at each parameter only when the optimizers or the buckets have changed."""

    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[Optimizer]) -> None:
        self.optimizers, self._parameters, self._reader = optimizers, parameters, OptimizerReader(optimizers)
        self._stamp: Any = None
        self._updates: list[BucketUpdate] = []

    def current(self, exchange: BucketPlan) -> tuple[OptimizerView, list[BucketUpdate]]:
        view = self._reader.view()
        strides = list(map(torch.Tensor.stride, self._parameters))
        if (stamp := (view.serial_number, view.state_stamp(), exchange.buckets, strides)) != self._stamp:
            members = ([self._parameters[number] for number in bucket] for bucket in exchange.buckets)
            self._stamp, self._updates = stamp, [BucketUpdate(parameters, view) for parameters in members]
        return view, self._updates


class Averaging:
    def __init__(self, collectives: Collectives, parameters: Sequence[torch.Tensor], exchange: BucketPlan) -> None:
        self.exchange, self._collectives, self._parameters = exchange, collectives, parameters
        self.buckets: list[Bucket | None] = []  # Those that have been sent. None once it is applied.
        self.keeps_gradients = True
        self._prepared: tuple[list[BucketUpdate], torch.Tensor] | None = None  # With the settings.

    def start_reduce(self, position: int) -> Finish:
        members = [self._parameters[number] for number in self.exchange.buckets[position]]
        self.buckets.append(bucket := Bucket(members[0], self._shares_of(members), self._collectives))
        return bucket.flat

    def _shares_of(self, members: Sequence[torch.Tensor]) -> list[list[Stretch]]:
        return [[Stretch(parameter, 0, parameter.numel()) for parameter in members]]

    def prepare_updates(self, known: BucketUpdates) -> bool:
        """Fix each update with this step's settings. False if any must be left to an optimizer's own `step()`."""
        view, updates = known.current(self.exchange)
        if not view.are_all_native:
            return False
        for bucket, update in zip(filter(None, self.buckets), updates, strict=True):
            if any(bucket.has_all or bucket.means()[position] is not None for position in update.without_kernel):
                return False
        if any(parameter.grad is not None for parameter in parameters_of(known.optimizers)):
            return False  # It is not the model's, so it is this rank's alone.
        self._prepared = updates, view.settings
        return True

    def update(self, position: int) -> None:
        """Makes the bucket's prepared updates, once."""
        if (bucket := self.buckets[position]) is None:
            return
        if self._prepared:
            update, settings = self._prepared[0][position], self._prepared[1]
            torch.ops.opweave.update_from_bucket.default(
                bucket.flat(), update.parameters, update.state, update.kinds, settings, self.keeps_gradients
            )
        else:
            for (parameter, _, _), mean in zip(bucket.own, bucket.means(), strict=True):
                parameter.grad = None if mean is None else mean.as_strided(parameter.shape, gradient_strides(parameter))
        self.buckets[position] = None

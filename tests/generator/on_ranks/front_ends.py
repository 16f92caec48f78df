"""What a program on two ranks finds as `front`: opweave, or DistributedDataParallel."""

import operator
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opweave
from generator.front_ends import Opweave, Plain, PlainStep, detached

TIMEOUT_S, DDP_TIMEOUT_S = 120, 20  # Only opweave has to trace.


class _Loss(nn.Module):
    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn, self.results = model, loss_fn, []
        own = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        self._ddp_params_and_buffers_to_ignore = [f"model.{name}" for name in own]

    def forward(self, *args):
        """DDP would put copies in the place of the other results."""
        self.results.append(self.loss_fn(self.model, *args))
        return self.results[-1][0]


class DdpStep(PlainStep):
    """It wraps the model anew whenever DDP would have to be made again."""

    def __init__(self, model, optimizer, loss_fn, **options):
        super().__init__(model, optimizer, self._through_ddp, **options)
        self._loss, self._ddp, self._tensors, self._trained = _Loss(model, loss_fn), None, None, None
        # On the default group, its all-reduces could pair up with the program's.
        self._group = dist.new_group(timeout=timedelta(seconds=DDP_TIMEOUT_S))
        self._wrap()

    def _wrap(self):
        parameters = list(self.model.parameters())
        members = [
            item for optimizer in self.optimizers for group in optimizer.param_groups for item in group["params"]
        ]
        tensors = [*map(id, parameters + members), len(list(self.model.buffers()))]
        trained = [(parameter.requires_grad, parameter.stride()) for parameter in parameters]
        if (tensors, trained) == (self._tensors, self._trained):
            return
        if tensors == self._tensors and self.pending and all(map(operator.le, trained, self._trained)):
            return  # DDP goes on averaging a weight that was frozen during this accumulation.
        if earlier := self._ddp:
            earlier._remove_autograd_hooks()
        is_new = tensors != self._tensors
        self._ddp = DistributedDataParallel(
            self._loss, process_group=self._group, find_unused_parameters=True, init_sync=is_new
        )
        self._ddp.require_forward_param_sync = earlier.require_forward_param_sync if earlier else True
        self._tensors, self._trained, self._kept_alive = tensors, trained, parameters

    def _through_ddp(self, _, *args):
        loss = self._ddp(*args)
        return loss, *self._loss.results.pop()[1:]

    def __call__(self, *args):
        self._wrap()
        with nullcontext() if self.pending + 1 == self.accumulate else self._ddp.no_sync():
            return super().__call__(*args)

    @torch.no_grad()
    def evaluate(self, *args):
        return detached(self._through_ddp(None, *args))

    def synchronize(self):
        pass


class Ddp(Plain):
    TrainStep, DataParallel = DdpStep, opweave.DataParallel


class Replicated(Opweave):
    DataParallel = opweave.DataParallel
    steps = []  # noqa: RUF012  # For whoever runs the program to close.

    @classmethod
    def TrainStep(cls, *args, **options):
        cls.steps.append(opweave.TrainStep(*args, **options, timeout_s=TIMEOUT_S))
        return cls.steps[-1]

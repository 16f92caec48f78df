"""Runs a script that acts between calls, through a strategy and in plain PyTorch."""

import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twins import FLOAT64

import opweave
from opweave import DataParallel, ModelParallel, Pipeline


def mean_square(model, x):
    return (model(x) - 1).square().mean()


class Plain:
    """DDP over a `group`, wrapped anew when the model's parameters change. Without one, a single process."""

    is_server = False

    def __init__(self, model, optimizer, loss_fn, group, clip_grad_norm=None):
        self.model, self.optimizer, self.loss_fn, self.group = model, optimizer, loss_fn, group
        self.max_norm, self.wrapped, self.known = clip_grad_norm, model, None
        self.wrap()

    def wrap(self):
        if (current := [(id(item), item.shape, item.stride()) for item in self.model.parameters()]) != self.known:
            if self.group:
                self.wrapped = None
                self.wrapped = DistributedDataParallel(self.model, process_group=self.group)
            elif self.known:
                for tensor in self.model.state_dict().values():
                    dist.broadcast(tensor, 0)
        self.known = current

    def __call__(self, *batch):
        self.wrap()
        self.optimizer.zero_grad()
        (loss := self.loss_fn(self.wrapped, *batch)).backward()
        if self.max_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)
        self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, *batch):
        return self.loss_fn(self.wrapped, *batch)

    def synchronize(self):
        pass

    close = synchronize


@dataclass
class Script:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: object = None
    call: int = 0


def layers():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def train(make_step, between, make_model, make_optimizer, seed, calls):
    torch.manual_seed(0)
    script = Script(model := make_model().double(), make_optimizer(model))
    script.step = make_step(model, script.optimizer)
    torch.manual_seed(10 + dist.get_rank())  # For new layers.
    generator, results = torch.Generator().manual_seed(seed), []
    for call in range(0 if script.step.is_server else calls):
        script.call = call
        results.append(script.step(torch.randn(4, 4, dtype=torch.float64, generator=generator)))
        results.append(between(script))
    script.step.close()
    return results, model.state_dict(), script.optimizer.state_dict()["state"]


def compare(strategy, between=lambda _: None, model=layers, optimizer=adam, group=None, calls=5, **options):
    """Returns our warnings. `group` has the workers of a parameter server."""
    seed = 0 if isinstance(strategy, Pipeline | ModelParallel) else dist.get_rank()
    ours = partial(opweave.TrainStep, loss_fn=mean_square, parallel=strategy, timeout_s=60, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = train(ours, between, model, optimizer, seed, calls)
    if dist.get_rank() >= getattr(strategy, "servers", 0):
        group = dist.group.WORLD if isinstance(strategy, DataParallel) else group
        plain = partial(Plain, loss_fn=mean_square, group=group, **options)
        torch.testing.assert_close(found, train(plain, between, model, optimizer, seed, calls), **FLOAT64)
    return " ".join(str(warning.message) for warning in caught if warning.category is opweave.OpweaveWarning)


def at(**actions):
    """`after_1=action` runs it after the call with that number."""
    return lambda script: actions.get(f"after_{script.call}", lambda _: None)(script)

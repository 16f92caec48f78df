"""Trains a model twice from one state, in plain PyTorch and through opweave, and compares everything."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import opweave

FLOAT64 = {"rtol": 1e-6, "atol": 1e-8, "equal_nan": True}


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


def small_network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3)).double()


def small_batch(size=5):
    return torch.randn(size, 6, dtype=torch.float64), torch.randint(3, (size,))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def loss_of(result):
    return result["loss"] if isinstance(result, dict) else result[0] if isinstance(result, tuple) else result


def listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


class PlainLoop:
    """The reference: what a TrainStep call stands for, in plain PyTorch."""

    def __init__(self, model, optimizer, loss_fn, clip_grad_norm=None, accumulate=1):
        self.model, self.optimizers, self.loss_fn = model, listed(optimizer), loss_fn
        self.max_norm, self.accumulate, self.calls, self.grad_norm = clip_grad_norm, accumulate, 0, None

    def __call__(self, *args, **kwargs):
        if self.calls % self.accumulate == 0:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        result = self.loss_fn(self.model, *args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            (loss_of(result) / self.accumulate).backward()
            self.calls += 1
            if self.calls % self.accumulate == 0:
                if self.max_norm:
                    groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
                    parameters = [parameter for group in groups for parameter in group["params"]]
                    self.grad_norm = nn.utils.clip_grad_norm_(parameters, self.max_norm)
                for optimizer in self.optimizers:
                    optimizer.step()
        return result


class Twins:
    """`route` is "step" for TrainStep, or "backend" for a plain loop over the compiled loss."""

    def __init__(self, model, loss_fn=classify, make_optimizer=adam, route="step", tolerance=FLOAT64, **options):
        self.models = [copy.deepcopy(model), model]
        self.optimizers = [make_optimizer(twin) for twin in self.models]
        self.tolerance = tolerance
        shared = {key: options[key] for key in ("clip_grad_norm", "accumulate") if key in options}
        self.reference = PlainLoop(self.models[0], self.optimizers[0], loss_fn, **shared)
        if route == "step":
            self.step = opweave.TrainStep(model, self.optimizers[1], loss_fn, **({"strict": True} | options))
            self.report = self.step.report
        else:
            compiled = torch.compile(loss_fn, backend="opweave")
            self.step = PlainLoop(model, self.optimizers[1], compiled, **shared)
            self.report = lambda: opweave.report(compiled)

    def __call__(self, *args, **kwargs):
        before, pythons, numpys = torch.get_rng_state(), random.getstate(), np.random.get_state()
        expected = self.reference(*copy.deepcopy(args), **kwargs)
        after = torch.get_rng_state()
        torch.set_rng_state(before)
        random.setstate(pythons)
        np.random.set_state(numpys)
        result = self.step(*args, **kwargs)
        assert torch.equal(torch.get_rng_state(), after), "the random state differs"
        torch.testing.assert_close(result, expected, **self.tolerance)
        return result

    def train(self, steps, make_batch=small_batch):
        """Calls 2 to 12 always run scheduled; later ones, until settled, may be the eager yardstick."""
        for _ in range(steps):
            self(*make_batch())
        self.assert_alike()
        return self

    def both(self, change):
        """Apply `change(model, optimizer)` to each twin, with the same random draws."""
        state, results = torch.get_rng_state(), []
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            torch.set_rng_state(state)
            results.append(change(model, optimizer))
        return results

    def assert_alike(self):
        expected, actual = (
            {
                "weights and buffers": model.state_dict(),
                "gradients": {name: dense(parameter.grad) for name, parameter in model.named_parameters()},
                "optimizer state": [item.state_dict()["state"] for item in listed(optimizer)],
            }
            for model, optimizer in zip(self.models, self.optimizers, strict=True)
        )
        torch.testing.assert_close(actual, expected, **self.tolerance)

    @property
    def scheduled_fraction(self):
        return self.report().to_dict()["scheduled_fraction"]


def dense(gradient):
    return (gradient.is_sparse, gradient.to_dense()) if gradient is not None else None


class Lambda(nn.Module):
    """A model from a function of its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.double()

    def forward(self, *args):
        return self.function(self, *args)


def settle(step, make_batch=small_batch):
    """Returns the number of calls it took."""
    for calls in range(1, 101):
        step(*make_batch())
        if step.settled:
            return calls
    raise AssertionError("the step never settled")

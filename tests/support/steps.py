"""Runs a trainer's `step` twice from one state, eagerly and compiled, and compares everything."""

import copy

import torch
from torch import nn
from twins import FLOAT64, small_batch, small_network

import opweave


class Scripted(nn.Module):
    """A trainer whose step is `script(trainer, x, y)`, with two small networks and an optimizer for each."""

    def __init__(self, script, make_optimizer=lambda net: torch.optim.Adam(net.parameters(), 1e-2), batch=None):
        super().__init__()
        self.net, self.other = small_network(), small_network()
        self.optimizers = [make_optimizer(self.net), make_optimizer(self.other)]
        self.script, self.batch = script, batch or (lambda _: small_batch())
        self.log, self.calls = [], 0

    def step(self, *args, **kwargs):
        return self.script(self, *args, **kwargs)

    def descend(self, loss, number=0):
        self.optimizers[number].zero_grad()
        loss.backward()
        self.optimizers[number].step()


class CompiledTwins:
    """Runs `step` eagerly on a copy, and compiled on the trainer itself."""

    def __init__(self, trainer, tolerance=FLOAT64, **options):
        self.trainers, self.tolerance = [copy.deepcopy(trainer), trainer], tolerance
        self.step = opweave.compile(trainer.step, **({"strict": True} | options))
        self.calls = 0

    def __call__(self, *args, **kwargs):
        before, own_args = torch.get_rng_state(), copy.deepcopy(args)
        expected = self.trainers[0].step(*own_args, **kwargs)
        after = torch.get_rng_state()
        torch.set_rng_state(before)
        result = self.step(*args, **kwargs)
        assert torch.equal(torch.get_rng_state(), after), "the random state differs"
        torch.testing.assert_close(described((result, args)), described((expected, own_args)), **self.tolerance)
        return result

    def train(self, calls):
        for _ in range(calls):
            self(*self.trainers[0].batch(self.calls))
            self.calls += 1
        self.assert_alike()
        return self

    def assert_alike(self):
        expected, actual = (
            {
                "weights and buffers": trainer.state_dict(),
                "parameters": described(list(trainer.parameters())),
                "optimizers": [item.state_dict()["state"] for item in trainer.optimizers],
                "rates": [group["lr"] for item in trainer.optimizers for group in item.param_groups],
                "Python": (list(trainer.log), trainer.calls),
            }
            for trainer in self.trainers
        )
        torch.testing.assert_close(actual, expected, **self.tolerance)

    @property
    def facts(self):
        return self.step.report().to_dict()


def described(value):
    """With what `assert_close` does not look at."""
    if isinstance(value, torch.Tensor):
        return value.detach(), value.requires_grad, value.is_leaf, value.grad if value.is_leaf else None
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return [described(item) for item in value] if isinstance(value, tuple | list) else value

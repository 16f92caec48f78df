"""Tells one story of training twice, in plain PyTorch and through opweave, and compares how it ends.

Unlike `Twins`, each telling builds everything anew, so a story may keep state in closures, caches and patches.
"""

import random

import numpy as np
import pytest
import torch
from torch import nn
from twins import FLOAT64, PlainLoop

import opweave

both_routes = pytest.mark.parametrize("route", ["step", "backend"])
may_fall_back = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")


class Story:
    def __init__(self, route, patch):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        self.route, self.patch, self.log = route, patch, []
        self.model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}).double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)

    def start(self, loss_fn, **options):
        if self.route == "step":
            self.step = opweave.TrainStep(self.model, self.optimizer, loss_fn, **options)
            self.report = self.step.report
        else:
            called = torch.compile(loss_fn, backend="opweave") if self.route == "backend" else loss_fn
            self.step = PlainLoop(self.model, self.optimizer, called, accumulate=options.get("accumulate", 1))
            self.report = lambda: opweave.report(called)
        return self

    def train(self, calls=4, change=lambda x: x):
        """An error is part of the story."""
        for _ in range(calls):
            x = change(torch.randn(3, 4, dtype=torch.float64))
            try:
                self.log.append(self.step(x).detach())
            except (ValueError, AssertionError, IndexError, torch.linalg.LinAlgError) as error:
                self.log.append(type(error).__name__)
            self.log.append(x)
        return self

    def ending(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        numbers = [item for item in self.log if not isinstance(item, str)]
        return numbers, self.model.state_dict(), gradients, torch.get_rng_state(), random.random(), np.random.rand()


def assert_same_story(tell, route):
    """`tell(story)` starts and trains it. Returns opweave's report."""
    endings, words = [], []
    for way in ("eager", route):
        with pytest.MonkeyPatch.context() as patch:
            tell(story := Story(way, patch))
            endings.append(story.ending())
            words.append([item if isinstance(item, str) else None for item in story.log])
    assert words[1] == words[0]
    torch.testing.assert_close(endings[1], endings[0], **FLOAT64)
    return story.report().to_dict()


def plain_loss(model, x):
    return model.b(model.a(x).tanh()).square().mean()


def asserts(model, x):
    """It is here because pytest rewrites the assertions in test files."""
    hidden = model.a(x)
    assert hidden.isfinite().all(), "the activations have diverged"
    return hidden.square().mean()

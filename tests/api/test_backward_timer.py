"""A race counts a call's own share of the user's backward pass. A clock that only marked nodes move shows which."""

from types import SimpleNamespace

import pytest
import torch

import opweave
from opweave.capture.node_numbers import number_of_next_node
from opweave.jit import backward_timer
from opweave.jit.backward_timer import BackwardTimer
from opweave.search.trial import EAGER


@pytest.fixture
def taking(monkeypatch):
    """Passes a tensor through a node whose backward pass takes so many seconds."""
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(backward_timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, seconds):
            ctx.seconds = seconds
            return tensor.clone()

        @staticmethod
        def backward(ctx, gradient):
            clock.now += ctx.seconds
            return gradient, None

    return Slow.apply


def watched(timer, call):
    first = number_of_next_node()
    result = call()
    timer.watch(EAGER, result, range(first, number_of_next_node()), 1.0, is_racing=True)
    return result


def test_neither_the_loss_nor_earlier_work_counts(taking):
    """weight --> 100 --> [ 1 --> 2 ] --> 1000 --> loss
    \\-> 500 -----------------------------/"""
    timer, weight = BackwardTimer(), torch.ones(2, requires_grad=True)
    before, beside = taking(weight, 100), taking(weight, 500)
    own = watched(timer, lambda: taking(taking(before, 1), 2))
    assert timer.usual_s(EAGER, is_racing=True) is None
    loss = (taking(own, 1000) + beside).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert timer.usual_s(EAGER, is_racing=True) == 3
    assert weight.grad.tolist() == [4, 4]


@pytest.mark.parametrize(("used", "seconds"), [("early", 5), ("late", 9)])
def test_an_output_that_the_loss_ignores_does_not_count(used, seconds, taking):
    timer, weight = BackwardTimer(), torch.ones(2, requires_grad=True)

    def call():
        trunk = taking(weight, 1)
        return {"early": taking(trunk, 4), "late": taking(trunk, 8)}

    watched(timer, call)[used].sum().backward()
    assert timer.usual_s(EAGER, is_racing=True) == seconds


class WithItsLoss(torch.nn.Linear):
    def forward(self, x):
        logits = super().forward(x).tanh()
        return logits, logits.square().mean()


def test_timing_a_pass_does_not_count_as_looking_at_the_logits():
    model = opweave.compile(WithItsLoss(4, 3))
    for _ in range(40):
        _logits, loss = model(torch.randn(5, 4))
        loss.backward()
    assert set(model.report().to_dict()["ran_eagerly"]) <= {"plain eager won the race"}

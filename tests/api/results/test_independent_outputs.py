"""A backward pass through a region reaches what eager's would, needs what eager's would, and nothing more."""

import contextlib

import pytest
import torch
from generator.eager_bets import enabled_without_waiting
from stories import may_fall_back
from torch import nn
from twins import FLOAT64

import opweave


class TwoHeads(nn.Module):
    """x --> actor --> first;  y --> critic --> second;  `unread` is only detached."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(2))

    def forward(self, x, y, unread):
        return self.actor(x / 2 + unread.detach()), self.critic(y / 2)


def inputs():
    return [torch.randn(3, 4) for _ in range(3)]


def carries_its_state(model, call, log):
    first, second = call(*inputs()[:2], log[-1] if log else torch.zeros(3, 4))
    (first + second).sum().backward()
    log.append(first)


def stops_before_a_function(model, call, log):
    class Rounding(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.round())
        backward = staticmethod(lambda _, gradient: gradient)

    leaf = torch.randn(3, 4, requires_grad=True)
    sum(call(*inputs()[:2], Rounding.apply(leaf))).sum().backward()
    log.append(leaf.grad)


def has_hooks_on_an_unused_head(model, call, log):
    with model.critic[0].weight.register_hook(lambda gradient: log.append(gradient)):
        call(*inputs())[0].sum().backward()


def frees_each_history_in_turn(model, call, log):
    leaves = [item.requires_grad_() for item in inputs()]
    for output in call(*map(torch.tanh, leaves)):
        output.sum().backward()
    log += [leaf.grad for leaf in leaves]


def updates_between_the_passes(model, call, log):
    for output, head in zip(call(*inputs()), model.children(), strict=True):
        output.square().sum().backward()
        torch.optim.SGD(head.parameters(), 0.01).step()


def updates_a_bias_between_the_passes(model, call, log):
    total = sum(call(*inputs())).square().sum()
    total.backward(retain_graph=True)
    torch.optim.SGD([model.actor[0].bias], 0.01).step()
    total.backward()


def freezes_the_model_for_the_call(model, call, log):
    x, y, unread = inputs()
    model.requires_grad_(False)
    total = sum(call(x.requires_grad_(), y, unread)).square().sum()
    model.requires_grad_(True)
    torch.autograd.grad(total, x, create_graph=True)[0].square().sum().backward()
    log.append(x.grad)


def refills_an_array(model, call, log):
    x, y, unread = inputs()
    first, second = call(x, torch.from_numpy(array := y.numpy()), unread)
    array[:] = 0
    first.sum().backward(), second.square().sum().backward()


def refills_a_batch_before_a_penalty(model, call, log):
    x, y, unread = inputs()
    total = sum(call(x, y, unread)).square().sum()
    x.zero_()
    torch.autograd.grad(total, model.actor[0].weight, create_graph=True)[0].square().sum().backward()


def uses_the_first(model, call, log):
    call(*inputs())[0].sum().backward()


def story(uses, route):
    torch.manual_seed(0)
    model, log = TwoHeads(), []
    call = torch.compile(model, backend="opweave") if route == "backend" else model
    with enabled_without_waiting() if route == "enable" else contextlib.nullcontext():
        for use in uses:
            use(model, call, log)
    report = None if route == "eager" else opweave.report(call) if route == "backend" else opweave.report()
    return (log, model.state_dict(), [weight.grad for weight in model.parameters()]), report and report.to_dict()


def assert_as_eager(uses, route):
    found, report = story(uses, route)
    torch.testing.assert_close(found, story(uses, "eager")[0], **FLOAT64)
    return report


pytestmark = [pytest.mark.usefixtures("in_float64"), pytest.mark.parametrize("route", ["backend", "enable"])]


@pytest.mark.parametrize(
    "use", [carries_its_state, stops_before_a_function, has_hooks_on_an_unused_head, updates_a_bias_between_the_passes]
)
def test_these_stay_scheduled(use, route):
    assert any(row["scheduled_fraction"] == 1 for row in assert_as_eager([use] * 9, route)["graphs"])


@may_fall_back
@pytest.mark.parametrize("usual_calls", [0, 7])
@pytest.mark.parametrize(
    "use", [frees_each_history_in_turn, updates_between_the_passes, freezes_the_model_for_the_call, refills_an_array]
)
def test_other_backward_passes_give_eagers_gradients(use, usual_calls, route):
    assert assert_as_eager([uses_the_first] * usual_calls + [use] * 7, route)["graphs"]


@may_fall_back
def test_a_backward_pass_that_must_raise_leaves_eagers_gradients(route, monkeypatch):
    def forward(model, x, *_):
        result = model.actor(x)
        x.clamp_(-1, 1)
        return result

    def fails_in_the_first_layer(model, call, log):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            call(*inputs()).sum().backward()

    monkeypatch.setattr(TwoHeads, "forward", forward)
    assert assert_as_eager([fails_in_the_first_layer] * 7, route)["graphs"]


@may_fall_back
def test_a_batch_that_is_spoiled_after_the_call_leaves_eagers_gradients(route, monkeypatch):
    def spoils_the_batch(model, call, log):
        result = call(x := inputs()[0])
        x.clamp_(-1, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    monkeypatch.setattr(TwoHeads, "forward", lambda model, x: model.actor(x))
    assert assert_as_eager([spoils_the_batch] * 7, route)["graphs"]


@may_fall_back
def test_a_batch_that_eager_does_not_save_may_be_refilled(route):
    assert assert_as_eager([refills_a_batch_before_a_penalty] * 7, route)["graphs"]

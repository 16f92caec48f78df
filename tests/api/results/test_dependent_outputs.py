"""A region that returns both a value and something computed from it must keep that dependence."""

import pytest
import torch
from stories import assert_same_story, may_fall_back
from torch.nn import functional as F

import opweave


def chain(model, x):
    """x --> first --> second --> loss; `first` also reaches the loss directly, and `apart` does not."""
    first = F.dropout(model.a(x), 0.2)
    first[0] *= 2
    second = model.b(first).tanh()
    return (second * first).sum(), first, second, model.b.weight.sin().sum()


def gradients_of_outputs(log, model, loss, first, second, _):
    log += torch.autograd.grad(loss + first.sum(), [first, second, model.a.weight], retain_graph=True)
    loss.backward()


def gradient_of_one_output(log, _, loss, first, *__):
    log += torch.autograd.grad(loss, first)


def retains(log, _, loss, first, second, __):
    first.retain_grad(), second.retain_grad()
    loss.backward()
    log += [first.grad, second.grad]


def hooks(log, _, loss, first, second, __):
    second.register_hook(lambda gradient: gradient * 3)
    first.register_hook(lambda gradient: log.append(gradient))
    loss.backward()


def hooks_a_node(log, _, loss, first, *__):
    first.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    loss.backward()


def differentiates_twice(log, _, loss, first, *__):
    (slope,) = torch.autograd.grad(loss, first, create_graph=True)
    log += torch.autograd.grad(slope.square().sum(), first, retain_graph=True)
    (loss + slope.square().sum()).backward()


def goes_backward_in_turn(log, _, loss, first, second, apart):
    loss.backward()
    apart.backward()


def uses_all(log, _, loss, first, second, apart):
    (loss + first.sin().sum() + second.sum() + apart).backward()


def story_of(use, plain_calls):
    def tell(story):
        function = chain if story.route == "eager" else torch.compile(chain, backend="opweave")
        story.report = lambda: opweave.report(function)
        for call in range(plain_calls + 3):
            story.optimizer.zero_grad()
            outputs = function(story.model, torch.randn(3, 4, dtype=torch.float64))
            if call < plain_calls:
                outputs[0].backward()
            else:
                use(story.log, story.model, *outputs)
            story.optimizer.step()

    return tell


@may_fall_back
@pytest.mark.parametrize("plain_calls", [0, 3])
@pytest.mark.parametrize(
    "use",
    [
        gradients_of_outputs,
        gradient_of_one_output,
        retains,
        hooks,
        hooks_a_node,
        differentiates_twice,
        goes_backward_in_turn,
    ],
)
def test_whoever_looks_sees_eagers_gradients(use, plain_calls):
    assert_same_story(story_of(use, plain_calls), "backend")


def test_it_stays_scheduled_while_nobody_looks():
    assert assert_same_story(story_of(uses_all, 0), "backend")["scheduled_fraction"] == 1


@may_fall_back
def test_the_smallest_case():
    def function(x):
        hidden = x * 2
        return (hidden * 3).sum(), hidden

    total, hidden = torch.compile(function, backend="opweave")(torch.ones(1, requires_grad=True))
    assert torch.autograd.grad(total + hidden.sum(), hidden) == (4,)


@may_fall_back
def test_a_loss_that_differentiates_by_an_activation():
    def loss_fn(model, x):
        hidden = model.a(x).tanh()
        energy = model.b(hidden).square().sum()
        (force,) = torch.autograd.grad(energy, hidden, create_graph=True)
        return force.square().mean() + energy

    assert_same_story(lambda story: story.start(loss_fn).train(5), "step")

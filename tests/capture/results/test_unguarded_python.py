"""Python that eager runs on every call, and that a recording could freeze or skip."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
from stories import assert_same_story, both_routes, may_fall_back, plain_loss
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import opweave

state = {"scale": 1.0, "calls": []}


@torch.library.custom_op("opweave_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    state["calls"].append("forward")
    return x * x


def keep_input(ctx, inputs, output):
    if type(output) is torch.Tensor:  # Dynamo also calls it on fake tensors, once.
        state["calls"].append("setup")
    ctx.save_for_backward(*inputs)
    ctx.scale = state["scale"]


def gradient_by_numpy(ctx, gradient):
    state["calls"].append("backward")
    return gradient * torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy()) * ctx.scale


square.register_fake(torch.empty_like)
square.register_autograd(gradient_by_numpy, setup_context=keep_input)


@torch.library.custom_op("opweave_tests::spread", mutates_args=())
def spread(parts: list[torch.Tensor], ignored: torch.Tensor, times: int) -> tuple[torch.Tensor, torch.Tensor]:
    return sum(parts) * times + torch.rand(()), parts[0].argmax(-1)


spread.register_fake(lambda parts, ignored, times: (torch.empty_like(parts[0]), parts[0].argmax(-1)))
spread.register_autograd(lambda ctx, gradient, _: ([gradient, gradient * state["scale"]], None, None))

library = torch.library.Library("opweave_tests", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: x.sin() * state["scale"], "CompositeImplicitAutograd")

CUSTOM = {
    "on an activation": lambda m, x: m.b(square(m.a(x)).tanh_()).mean(),
    "on a weight": lambda m, x: m.b(x @ square(m.a.weight)).square().mean(),
    "in a checkpoint": lambda m, x: checkpoint(lambda h: m.b(square(h)).tanh(), m.a(x), use_reentrant=False).mean(),
    "with lists, draws and no gradient": lambda m, x: sum(
        part.sum() for part in spread([m.a(x), F.dropout(x * m.b.bias)], m.b.weight, 2)
    ),
    "composite": lambda m, x: m.b(torch.ops.opweave_tests.composite(m.a(x))).square().mean(),
}


@both_routes
@pytest.mark.parametrize("kind", CUSTOM)
def test_a_custom_operators_python_runs_on_every_call(kind, route):
    def tell(story):
        story.start(CUSTOM[kind], strict=True)
        state["calls"].clear()
        for call in range(6):
            state["scale"] = 1 + call / 4
            story.train(1)
        story.log += state["calls"]

    assert assert_same_story(tell, route)["scheduled_fraction"] == 1


def test_a_custom_backward_function_sees_each_calls_values():
    state["scale"] = 1.0
    compiled = torch.compile(lambda x: square(x).sum(), backend="opweave")
    for value in (1.0, 2.0, 3.0):
        compiled(x := torch.tensor([value], requires_grad=True)).backward()
        assert x.grad == 2 * value


def test_a_custom_operators_graph_is_freed_with_or_without_a_backward_pass():
    from opweave.capture.record.custom_operators import _passes

    compiled = torch.compile(lambda x: square(x).sum(), backend="opweave")
    before = len(_passes)
    for call in range(10):
        loss = compiled(torch.ones(2, requires_grad=True))
        if call < 5:
            loss.backward()
    del loss
    assert len(_passes) <= before


@torch.compiler.allow_in_graph
def untraced(x):
    return x * state["scale"]


@torch.compiler.allow_in_graph
class UntracedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * state["scale"]


class TracedFunction(UntracedFunction):
    pass


def with_a_changing_scale(function):
    def tell(story):
        story.patch.setattr(torch.Tensor, "scaled", lambda x: x * state["scale"], raising=False)
        story.start(lambda m, x: m.b(function(m.a(x))).square().mean())
        for call in range(5):
            state["scale"] = 1 + call / 4
            story.train(1)

    return tell


def later(change):
    def tell(story):
        story.start(lambda m, x: plain_loss(m, x) + F.softplus(m.a(x)).mean()).train(3)
        story.kept = change(story)
        story.train(3)

    return tell


def counting(story, function):
    @functools.wraps(function)
    def counted(*args, **kwargs):
        story.log.append("called")
        return function(*args, **kwargs)

    return counted


def patched(owner, name):
    return later(lambda story: story.patch.setattr(owner, name, counting(story, getattr(owner, name))))


def doubled(owner, name):
    original = getattr(owner, name)
    return later(lambda story: story.patch.setattr(owner, name, lambda *args: original(*args) * 2))


def replace_step(story):
    inner = story.optimizer.step
    story.optimizer.step = types.MethodType(lambda self: (inner(), story.log.append("step")), story.optimizer)


def replace_step_then_schedule(story):
    replace_step(story)
    return torch.optim.lr_scheduler.StepLR(story.optimizer, 10)


def schedule_then_wrap_step(story):
    scheduler = torch.optim.lr_scheduler.StepLR(story.optimizer, 10)
    story.optimizer.step = counting(story, story.optimizer.step)
    return scheduler


def hook_the_node(register):
    def change(story):
        node = torch.autograd.graph.get_gradient_edge(story.model.a.weight).node
        register(node, story)
        return node

    return later(change)


def inside_loss(action, **options):
    def tell(story):
        def loss_fn(model, x):
            hidden = model.a(x)
            early = hidden.sin().mean()
            action(story, model, hidden)
            return model.b(hidden).square().mean() + early

        story.start(loss_fn, **options).train(6)

    return tell


def halve_the_rate(story, *_):
    story.optimizer.param_groups[0]["lr"] *= 0.5


def halve_a_tensor_rate(story):
    rate = story.optimizer.param_groups[0]["lr"] = torch.tensor(0.1, dtype=torch.float64)
    inside_loss(lambda *_: rate.mul_(0.5))(story)


def assigns_data(story):
    def loss_fn(model, x):
        if not model.ready:
            model.a.bias.data, model.ready = -x.mean(0), True
        return plain_loss(model, x)

    story.model.ready = False
    story.start(loss_fn).train(4)
    story.model.ready = False
    story.train(3)


def assigns_data_always(story):
    def loss_fn(model, x):
        model.a.weight.data = model.a.weight.data.clamp(-0.2, 0.2)
        return plain_loss(model, x)

    story.start(loss_fn).train(5)


def under_a_function_mode(story):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.backward:
                return function(args[0] * 2)
            return function(*args, **(kwargs or {}))

    story.start(plain_loss).train(3)
    with Doubling():
        story.train(3)


def packs_saved_tensors(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach() * 2, lambda tensor: tensor):
        return plain_loss(model, x)


def replaces_a_helper(name, replacement):
    def tell(story):
        class Base:
            def scale(self, x):
                return x * 2

            def __getitem__(self, _):
                return 3

            @classmethod
            def shift(cls, x):
                return x + 1

        class Helper(Base):
            pass

        helper = Helper()
        story.start(lambda m, x: plain_loss(m, helper.shift(helper.scale(x))) * helper[0]).train(3)
        setattr(Helper, name, replacement)
        story.train(3)

    return tell


def replaces_relu(story):
    story.start(lambda m, x: F.relu(m.a(x)).mean()).train(3)
    story.patch.setattr(torch, "relu", counting(story, torch.tanh))
    story.train(3)


def setting(name, value):
    return later(lambda story: story.optimizer.param_groups[0].update({name: value}))


STORIES = {
    "allow_in_graph": with_a_changing_scale(untraced),
    "an autograd function under allow_in_graph": with_a_changing_scale(UntracedFunction.apply),
    "an autograd function": with_a_changing_scale(TracedFunction.apply),
    "a method added to tensors": with_a_changing_scale(lambda x: x.scaled()),
    "step on the instance": later(replace_step),
    "step under a scheduler": later(replace_step_then_schedule),
    "step over a scheduler": later(schedule_then_wrap_step),
    "step on the class": patched(torch.optim.SGD, "step"),
    "the optimizer's arithmetic": patched(sys.modules["torch.optim.sgd"], "_single_tensor_sgd"),
    "zero_grad on the base class": patched(torch.optim.Optimizer, "zero_grad"),
    "Tensor.backward": patched(torch.Tensor, "backward"),
    "autograd.backward": patched(torch.autograd, "backward"),
    "forward on the class": doubled(nn.Linear, "forward"),
    "forward on the instance": later(lambda story: setattr(story.model.a, "forward", lambda x: x * 2)),
    "a module's __call__": doubled(nn.Linear, "__call__"),
    "a function of torch.nn.functional": doubled(F, "softplus"),
    "a function that torch's modules call": doubled(F, "linear"),
    "a function that torch's functions call": replaces_relu,
    "an inherited method": replaces_a_helper("scale", lambda self, x: x * 5),
    "a class method": replaces_a_helper("shift", classmethod(lambda cls, x: x - 1)),
    "a special method": replaces_a_helper("__getitem__", lambda self, _: 7),
    "an operator of tensors": doubled(torch.Tensor, "__add__"),
    "a method of tensors": doubled(torch.Tensor, "tanh"),
    "a hook on a weight's node": hook_the_node(
        lambda node, story: node.register_hook(lambda *_: story.log.append("hook"))
    ),
    "a pre-hook on a weight's node": hook_the_node(
        lambda node, _: node.register_prehook(lambda grads: (grads[0] * 3,))
    ),
    "a hook on an activation that was used before": inside_loss(lambda _, __, h: h.register_hook(lambda g: g * 3)),
    "a hook on a weight, in loss_fn": inside_loss(lambda _, m, __: m.a.weight.register_hook(lambda g: g * 0.5)),
    "the learning rate, in loss_fn": inside_loss(halve_the_rate),
    "a tensor as the learning rate, in loss_fn": halve_a_tensor_rate,
    "the optimizer's state, in loss_fn": inside_loss(lambda story, *_: story.optimizer.state.clear()),
    "zero_grad in loss_fn": inside_loss(lambda _, model, __: model.zero_grad(), accumulate=2),
    ".grad in loss_fn": inside_loss(lambda _, m, __: setattr(m.a.bias, "grad", torch.ones_like(m.a.bias))),
    ".data once": assigns_data,
    ".data always": assigns_data_always,
    "a function mode": under_a_function_mode,
    "saved-tensor hooks in loss_fn": lambda story: story.start(packs_saved_tensors).train(),
    "a NumPy learning rate": setting("lr", np.float32(0.25)),
    "None as a flag": setting("nesterov", None),
    "a text as a flag": setting("maximize", "yes"),
}


@may_fall_back
@both_routes
@pytest.mark.parametrize("name", STORIES)
def test_it_runs_as_in_eager(name, route):
    assert_same_story(STORIES[name], route)


def test_a_replaced_step_is_in_the_report():
    assert "SGD.step has been replaced" in str(assert_same_story(later(replace_step_then_schedule), "step"))


def test_a_scheduler_alone_leaves_the_update_to_the_executor():
    tell = later(lambda story: torch.optim.lr_scheduler.StepLR(story.optimizer, 10))
    assert assert_same_story(tell, "step")["scheduled_fraction"] == 1


@may_fall_back
def test_the_step_is_scheduled_once_its_data_has_been_initialised():
    assert assert_same_story(assigns_data, "step")["scheduled_fraction"] == 1


def test_strict_names_what_was_not_traced():
    model = nn.Linear(2, 2)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters()), lambda m, x: untraced(m(x)).sum(), strict=True)
    with pytest.raises(opweave.OpweaveError, match=r"inside untraced\(\).*test_unguarded_python.py"):
        step(torch.ones(2))

"""Backward functions and checkpoints read Python's values when the backward pass runs, as in eager."""

import pytest
import torch
from stories import may_fall_back
from three_ways import all_routes, assert_same_run, stepper
from torch import nn
from torch.utils.checkpoint import checkpoint

import opweave

settings = {"strength": 1.0, "contexts": 0}


class ReadsSetting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -settings["strength"] * gradient


class ReadsOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.owner.strength * gradient, None


class KeepsValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.factor = strength
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * torch.tanh(gradient), None


@torch.library.custom_op("opweave_tests::late_reader", mutates_args=())
def late_reader(x: torch.Tensor) -> torch.Tensor:
    return x * settings["strength"]


late_reader.register_fake(torch.empty_like)
late_reader.register_autograd(
    lambda ctx, gradient: gradient * settings["strength"],
    setup_context=lambda ctx, inputs, output: settings.update(contexts=settings["contexts"] + 1),
)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.drop, self.strength = nn.Linear(4, 4), nn.Linear(4, 4), nn.Dropout(0.5), 1.0

    def scaled(self, x):
        return (x * self.strength).sin()


READERS = {
    "a dict": lambda model, x: ReadsSetting.apply(x),
    "an attribute": lambda model, x: ReadsOwner.apply(x, model),
    "a checkpoint": lambda model, x: checkpoint(model.scaled, x, use_reentrant=False),
    "a custom operator": lambda model, x: late_reader(x),
}


def set_strength(model, value):
    model.strength = settings["strength"] = value


def trained(loss_fn, **options):
    def program(route):
        model = Network()
        settings.update(strength=1.0, contexts=0)
        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, **options)
        for _ in range(4):
            yield step(torch.randn(3, 4)), model, settings
        return step

    return program


@pytest.mark.parametrize("route", ["backend", "compile"])
@pytest.mark.parametrize("reader", READERS)
@may_fall_back
def test_the_caller_changes_a_value_before_backward(reader, route):
    def program(way):
        model = Network()

        def forward(x):
            return READERS[reader](model, model.first(x)).sum()

        if way != "eager":
            forward = torch.compile(forward, backend="opweave") if way == "backend" else opweave.compile(forward)
        for call in range(5):
            set_strength(model, 1.0)
            loss = forward(torch.randn(3, 4))
            set_strength(model, 1.0 if call < 3 else 0.25)
            loss.backward()
            yield model.first.weight.grad
        model.report = lambda: opweave.report(forward)
        return model

    reasons = " ".join(assert_same_run(program, route)["ran_eagerly"])
    assert ("which may change before backward()" in reasons) == (reader != "a custom operator")


@may_fall_back
@pytest.mark.parametrize("route", ["step", "compile"])
@pytest.mark.parametrize("reader", READERS)
def test_the_step_itself_changes_a_value_before_backward(reader, route):
    def loss_fn(model, x):
        set_strength(model, 1.0)
        loss = READERS[reader](model, model.first(x)).square().mean()
        set_strength(model, 0.25)
        return loss

    assert "Python " in assert_same_run(trained(loss_fn), route)["ran_eagerly"][0]


@may_fall_back
@all_routes
def test_a_checkpoint_of_a_lambda_in_a_loop_recomputes_the_last_layer(route):
    def loss_fn(model, x):
        for layer in (model.first, model.second):
            x = checkpoint(lambda h: layer(h).tanh(), x, use_reentrant=False)  # noqa: B023
        return x.square().mean()

    reasons = assert_same_run(trained(loss_fn), route)["ran_eagerly"]
    assert route == "backend" or "a Python value changes between" in reasons[0]


@all_routes
def test_values_that_cannot_change_in_between_stay_scheduled(route):
    def loss_fn(model, x):
        hidden = KeepsValue.apply(model.first(x), model.strength)
        hidden = checkpoint(lambda h: model.drop(model.second(h)).tanh(), hidden, use_reentrant=False)
        return (hidden if route == "backend" else late_reader(ReadsSetting.apply(hidden))).square().mean()

    facts = assert_same_run(trained(loss_fn, strict=True), route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


def test_a_layers_setting_that_changes_under_a_checkpoint_is_refused():
    model = Network()
    compiled = torch.compile(lambda x: checkpoint(model.drop, model.first(x), use_reentrant=False), backend="opweave")
    for _ in range(3):
        compiled(torch.ones(4)).sum().backward()
    model.zero_grad()
    loss = compiled(torch.ones(4)).sum()
    model.drop.p = 0.1
    with pytest.raises(opweave.OpweaveError, match=r"`p` has changed since the forward pass"):
        loss.backward()
    assert model.first.weight.grad is None


@may_fall_back
def test_a_stored_tensor_passes_gradients_to_the_next_call():
    def loss_fn(model, x):
        earlier, model.memory = getattr(model, "memory", 0), model.second.bias + x
        return (model.first(x) + earlier).square().mean()

    assert_same_run(trained(loss_fn), "step")


def test_a_hook_on_an_outputs_node_may_look_at_gradients_but_not_change_them():
    compiled, seen = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), backend="opweave"), []
    for _ in range(3):
        (output := compiled(torch.ones(2))).grad_fn.register_hook(lambda _, of_outputs: seen.append(of_outputs[0]))
        output.sum().backward()
    assert [gradient.tolist() for gradient in seen] == [[1, 1]] * 3
    output = compiled(torch.ones(2))
    output.grad_fn.register_hook(lambda of_inputs, _: tuple(None if g is None else g * 2 for g in of_inputs))
    with pytest.raises(opweave.OpweaveError, match=r"Use Tensor\.register_hook"):
        output.sum().backward()


@pytest.mark.parametrize("route", ["step", "backend"])
def test_hooks_on_weights_draw_their_noise_in_eagers_order(route):
    def program(way):
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 1))
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.01), lambda m, x: m(x).square().mean())
        for _ in range(4):
            yield step(torch.randn(3, 2, 4)), model
        return step

    assert assert_same_run(program, route)["scheduled_fraction"] == 1

"""A settled call keeps what it has worked out. Each of these changes must still reach it."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn
from twins import Lambda, Twins, small_batch, small_network


def set_setting(name, value):
    return lambda model, optimizer: optimizer.param_groups[0].update({name: value})


def replace_a_moment(model, optimizer):
    state = optimizer.state[model[0].weight]
    state["exp_avg"] = state["exp_avg"] * 3


def replace_a_parameters_state(model, optimizer):
    optimizer.state[model[0].weight] = {name: value * 2 for name, value in optimizer.state[model[0].weight].items()}


def replace_a_group(model, optimizer):
    optimizer.param_groups[0] = optimizer.param_groups[0] | {"lr": 0.1}


def zero_a_row_in_a_hook(model, optimizer):
    def hook(*_):
        model[0].weight.grad[0].zero_()

    optimizer.register_step_pre_hook(hook)


CHANGES = {
    "learning rate": set_setting("lr", 0.1),
    "betas": set_setting("betas", (0.5, 0.6)),
    "a moment": replace_a_moment,
    "a parameter's state": replace_a_parameters_state,
    "cleared state": lambda model, optimizer: optimizer.state.clear(),
    "loaded state": lambda model, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "a group": replace_a_group,
    "a dropped parameter": lambda model, optimizer: optimizer.param_groups[0]["params"].pop(),
    "a step hook": zero_a_row_in_a_hook,
    "no step": lambda model, optimizer: setattr(optimizer, "step", lambda: None),
    "no zeroing": lambda model, optimizer: setattr(optimizer, "zero_grad", lambda: None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_optimizer(name):
    twins = Twins(small_network()).train(6)
    twins.both(CHANGES[name])
    for _ in range(3):
        twins(*small_batch())
    torch.testing.assert_close(twins.models[1].state_dict(), twins.models[0].state_dict())


@pytest.mark.parametrize(("name", "value"), [("lr", torch.tensor(0.01, dtype=torch.float64)), ("betas", [0.9, 0.99])])
def test_a_setting_that_changes_in_place(name, value):
    twins = Twins(small_network())
    for optimizer in twins.optimizers:
        optimizer.param_groups[0][name] = copy.deepcopy(value)
    twins.train(6)
    for optimizer in twins.optimizers:
        optimizer.param_groups[0][name][0 if name == "betas" else ...] = 0.25
    twins.train(2)


@pytest.mark.parametrize(
    ("name", "value"), [("lr", np.float32(0.3)), ("lr", np.float16(0.3)), ("betas", tuple(np.float32([0.9, 0.999])))]
)
def test_a_narrow_setting_is_rounded_as_in_eager(name, value):
    twins = Twins(small_network()).train(6)
    twins.both(set_setting(name, value))
    twins.train(4)
    torch.testing.assert_close(twins.models[1].state_dict(), twins.models[0].state_dict(), rtol=1e-11, atol=1e-12)


def test_a_gradient_that_is_the_seed_itself_may_be_changed_in_place():
    twins = Twins(Lambda(lambda m, x: m.offset + x.sum(), offset=nn.Parameter(torch.zeros(()))), lambda m, x, _: m(x))
    for _ in range(6):
        twins.train(1).both(lambda model, _: model.offset.grad.mul_(5))


def test_a_guarded_object_that_has_died_leaves_no_graph_that_takes_any_call():
    def scaling_class(factor):
        return type("Scale", (nn.Module,), {"forward": lambda self, x: x * factor})

    twins = Twins(small_network())
    for factor in (2, 3, 4):
        twins.both(lambda model, _, factor=factor: model.__setitem__(1, scaling_class(factor)()))
        gc.collect()
        twins.train(4)


def test_the_compilers_stance_and_reset_are_obeyed():
    twins = Twins(small_network(), strict=False).train(4)
    with torch.compiler.set_stance("force_eager"):
        assert twins.train(1).scheduled_fraction == 0
    torch.compiler.reset()
    assert twins.train(4).scheduled_fraction == 1

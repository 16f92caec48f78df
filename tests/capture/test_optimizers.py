import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from twins import Twins, classify, small_batch, small_network

KNOWN = [
    partial(optim.SGD),
    partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    partial(optim.SGD, momentum=0.9, nesterov=True, maximize=True),
    partial(optim.Adam, weight_decay=0.1, betas=(0.3, 0.9), eps=1e-3),
    partial(optim.Adam, amsgrad=True, maximize=True, betas=(0.9, 0.5)),
    partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True, foreach=True),
    partial(optim.AdamW, fused=True),
    partial(optim.AdamW, weight_decay=0.3, amsgrad=True),
    partial(optim.RMSprop, weight_decay=0.1, alpha=0.8),
    partial(optim.RMSprop, centered=True, momentum=0.5, maximize=True),
    partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5, maximize=True),
]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("make", KNOWN, ids=lambda make: f"{make.func.__name__}-{'-'.join(make.keywords)}")
def test_known_optimizers_update_natively(make, accumulate):
    twins = Twins(small_network(), classify, lambda model: make(model.parameters(), 0.01), accumulate=accumulate)
    assert twins.train(12).scheduled_fraction == 1


def test_a_large_parameter_is_updated_by_several_threads():
    model = nn.Sequential(nn.Linear(6, 3001), nn.Linear(3001, 3)).double()
    assert Twins(model, schedule="serial", threads=3).train(4).scheduled_fraction == 1


class Halving(optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


@pytest.mark.parametrize("make", [optim.NAdam, optim.Adadelta, optim.Adafactor, Halving])
def test_other_optimizers_run_their_own_step_after_a_scheduled_backward(make):
    twins = Twins(small_network(), classify, lambda model: make(model.parameters(), 0.01), clip_grad_norm=0.1).train(6)
    assert 0.5 < twins.scheduled_fraction < 1
    assert make.__name__ in str(twins.report())


def test_step_hooks_see_gradients_and_old_weights():
    twins, seen = Twins(small_network()).train(3), ([], [])

    def watch(model, optimizer):
        log = seen[twins.models.index(model)]
        optimizer.register_step_pre_hook(lambda *_: log.append((model[0].weight.clone(), model[0].weight.grad.clone())))

    twins.both(watch)
    twins.train(3)
    assert len(seen[1]) == 3
    torch.testing.assert_close(seen[1], seen[0])


def test_several_optimizers_and_groups_share_one_clipping_norm():
    def make(model):
        groups = [
            {"params": [model[0].weight], "lr": torch.tensor(0.05)},
            {"params": [model[0].bias], "weight_decay": 0},
        ]
        return [
            optim.AdamW(groups, 0.01),
            optim.SGD([model[3].weight], 0.1, momentum=0.9),
            optim.Adamax([model[3].bias]),
        ]

    twins = Twins(small_network(), classify, make, clip_grad_norm=0.2, tolerance={"rtol": 1e-5, "atol": 1e-6}).train(8)
    torch.testing.assert_close(twins.step.grad_norm, twins.reference.grad_norm)


def test_a_parameter_outside_the_optimizer_keeps_accumulating():
    Twins(small_network(), classify, lambda model: optim.Adam(model[3].parameters()), clip_grad_norm=0.1).train(5)


schedulers = optim.lr_scheduler
SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.9),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 4]),
    "ConstantLR": schedulers.ConstantLR,
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.8),
    "PolynomialLR": schedulers.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, 3),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=10),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [3]),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 2)]),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize(("name", "make"), [(name, optim.Adam) for name in SCHEDULERS] + [("OneCycleLR", optim.SGD)])
def test_every_stock_scheduler(name, make):
    twins = Twins(small_network(), classify, lambda model: make(model.parameters(), 0.05))
    both = twins.both(lambda _, optimizer: SCHEDULERS[name](optimizer))
    for _ in range(8):
        twins(*small_batch())
        for scheduler in both:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    twins.assert_alike()
    assert twins.scheduled_fraction == 1


def test_a_checkpoint_resumes_with_or_without_opweave(tmp_path):
    twins = Twins(small_network()).train(5)
    torch.save([twins.models[1].state_dict(), twins.optimizers[1].state_dict()], tmp_path / "checkpoint.pt")
    twins.train(3)
    weights, state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert list(weights) == list(twins.models[0].state_dict())

    def resume(model, optimizer):
        model.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(state))

    twins.both(resume)
    assert twins.train(3).scheduled_fraction == 1


def test_state_in_another_layout_is_left_to_the_optimizer():
    twins = Twins(small_network()).train(3)

    def transpose_state(model, optimizer):
        state = optimizer.state[model[0].weight]
        state["exp_avg"] = state["exp_avg"].t().contiguous().t()

    twins.both(transpose_state)
    assert 0.5 < twins.train(3).scheduled_fraction < 1


def swap_owners(state, first, second):
    """The values keep their order, and only their owners change."""
    swapped = {first: second, second: first}
    entries = {swapped.get(parameter, parameter): own for parameter, own in state.items()}
    state.clear()
    state.update(entries)


REARRANGEMENTS = {
    "swapped owners": lambda optimizer, a, b: swap_owners(optimizer.state, a, b),
    "a new tensor": lambda optimizer, a, _: optimizer.state[a].update(square_avg=torch.ones_like(a)),
    "a dropped state": lambda optimizer, a, _: optimizer.state.pop(a),
    "a foreign entry": lambda optimizer, *_: optimizer.state.update(epoch=3),
    "another group": lambda optimizer, *_: optimizer.add_param_group(
        {"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.1}
    ),
    "no momentum": lambda optimizer, *_: optimizer.param_groups[0].update(momentum=0),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_an_optimizer_rearranged_between_calls(name):
    model = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    twins = Twins(model, classify, lambda model: optim.RMSprop(model.parameters(), momentum=0.5)).train(4)
    twins.both(lambda model, optimizer: REARRANGEMENTS[name](optimizer, model[0].bias, model[2].bias))
    assert twins.train(4).scheduled_fraction == 1

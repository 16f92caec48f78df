"""Whole training steps under `opweave.compile`, against eager."""

import collections
import math
import warnings

import numpy as np
import pytest
import torch
from steps import CompiledTwins, Scripted
from three_ways import assert_same_run
from torch import nn
from torch.nn import functional as F
from twins import Twins, classify, small_batch

import opweave
from opweave import OpweaveError, OpweaveWarning

pytestmark = pytest.mark.usefixtures("in_float64")


@pytest.mark.parametrize("name", ["sac", "gan", "pinn", "vae", "evaluation", "gin"])
def test_a_hundred_calls_are_eagers_and_scheduled(name, small_trainer):
    twins = CompiledTwins(small_trainer(name))
    for _ in range(10):
        twins.train(10)
    facts = twins.facts
    assert facts["scheduled_fraction"] == 1
    assert facts["ran_eagerly"] == []
    assert facts["hit_rate"] > 0.9
    assert facts["settled"]
    assert sum(row["calls"] for row in facts["graphs"]) == facts["calls"] == 100


def accumulates(t, x, y):
    classify(t.net, x, y).backward()
    t.calls += 1
    if t.calls % 2 == 0:
        t.optimizers[0].step()
        t.optimizers[0].zero_grad()


def keeps_zeros(t, x, y):
    t.optimizers[0].zero_grad(set_to_none=False)
    classify(t.net, x, y).backward()
    t.optimizers[0].step()


def edits_gradients(t, x, y):
    t.zero_grad()
    classify(t.net, x, y).backward()
    norms = [parameter.grad.norm() for parameter in t.parameters() if parameter.grad is not None]
    t.net[0].weight.grad.mul_(0.5).add_(0.01 * torch.randn(8, 6))
    t.net[0].bias.grad = None
    t.other[0].weight.grad = t.net[0].weight.grad * 2
    nn.utils.clip_grad_value_(t.net.parameters(), 0.05)
    for optimizer in t.optimizers:
        optimizer.step()
    return torch.stack(norms)


def updates_by_hand(t, x, y):
    slopes = torch.autograd.grad(classify(t.net, x, y), list(t.net.parameters()))
    with torch.no_grad():
        for parameter, slope in zip(t.net.parameters(), slopes, strict=True):
            parameter -= 0.1 * slope
        torch._foreach_lerp_(list(t.other.parameters()), list(t.net.parameters()), 0.1)


def updates_twice(t, x, y):
    for _ in range(2):
        t.descend(loss := classify(t.net, x, y))
    return loss


def retains_its_graph(t, x, y):
    t.zero_grad()
    shared = t.net(x)
    F.cross_entropy(shared, y).backward(retain_graph=True)
    (shared * t.other(x)).backward(torch.ones(5, 3), inputs=list(t.other.parameters()))
    for optimizer in t.optimizers:
        optimizer.step()


def penalises_gradients(t, x, y):
    t.zero_grad()
    classify(t.net, x, y).backward(create_graph=True)
    penalty = sum(parameter.grad.square().sum() for parameter in t.net.parameters())
    t.descend(penalty)
    return penalty.item()


def differentiates_thrice(t, x, y):
    value = t.net(x.requires_grad_())
    for _ in range(3):
        (value,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
    t.descend(value.square().mean())


def learns_to_learn(t, x, y):
    weights = dict(t.net.named_parameters())
    slopes = torch.autograd.grad(classify(t.net, x, y), list(weights.values()), create_graph=True)
    first, bias, last, _ = (weight - 0.1 * slope for weight, slope in zip(weights.values(), slopes, strict=True))
    t.descend(F.cross_entropy(F.linear(F.linear(x, first, bias).tanh(), last), y))


def attacks_its_input(t, x, y):
    probe = x.clone().requires_grad_()
    classify(t.net, probe, y).backward()
    t.descend(classify(t.net, x + 0.1 * probe.grad.sign(), y))
    return probe


def sets_its_rate(t, x, y):
    t.calls += 1
    t.optimizers[0].param_groups[0]["lr"] = 0.01 * math.exp(-t.calls / 10)
    t.descend(F.cross_entropy(t.net(x) / (1 + 0.9**t.calls), y))


def steps_with_a_closure(t, x, y):
    def closure():
        t.optimizers[0].zero_grad()
        (loss := classify(t.net, x, y)).backward()
        return loss

    return t.optimizers[0].step(closure)


def logs_numbers(t, x, y):
    t.descend(loss := classify(t.net, x, y))
    t.log.append({"loss": loss.item() * len(x), "mean": np.mean([loss.item(), y.double().sum().item()])})
    return (y == 0).any().item(), y.sum().item() + 1


def checkpoints(t, x, y):
    t.descend(F.cross_entropy(torch.utils.checkpoint.checkpoint(t.net, x, use_reentrant=False), y))


def evaluates_with_gradients_on(t, x, y):
    return classify(t.net, x, y)


WHOLE = [
    accumulates,
    keeps_zeros,
    edits_gradients,
    updates_by_hand,
    updates_twice,
    retains_its_graph,
    penalises_gradients,
    differentiates_thrice,
    learns_to_learn,
    attacks_its_input,
    sets_its_rate,
    steps_with_a_closure,
    logs_numbers,
    checkpoints,
    evaluates_with_gradients_on,
]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("script", WHOLE)
def test_a_step_is_one_program(script):
    twins = CompiledTwins(Scripted(script))
    for _ in range(16):
        twins.train(1)
    assert twins.facts["scheduled_fraction"] == 1
    assert twins.facts["ran_eagerly"] == []


def branches_on_its_loss(t, x, y):
    loss = classify(t.net, x, y)
    if loss.item() > 1.1:
        t.descend(loss)


def weighs_by_its_loss(t, x, y):
    loss = classify(t.net, x, y)
    t.descend(loss + classify(t.other, x, y) / loss.item())


def prints(t, x, y):
    t.descend(loss := classify(t.net, x, y))
    print(f"{loss.item():.2f}")
    t.descend(classify(t.other, x, y), 1)


def masks(t, x, y):
    out = t.net(x)
    t.descend(out[out[:, 0] >= out[:, 0].median()].square().sum())


def keeps_a_live_tensor(t, x, y):
    t.descend(classify(t.net, x, y))
    return t.other(x)


def reads_its_log(t, x, y):
    t.descend(loss := classify(t.net, x, y))
    t.log.append(loss.item())
    return sum(t.log[-3:])


@pytest.mark.parametrize(
    "script", [branches_on_its_loss, weighs_by_its_loss, prints, masks, keeps_a_live_tensor, reads_its_log]
)
def test_a_graph_break_costs_only_its_part(script):
    twins = CompiledTwins(Scripted(script), strict=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OpweaveWarning)
        twins.train(14)
    assert sum(item.category is OpweaveWarning for item in caught) <= 1
    assert twins.facts["scheduled_fraction"] > 0.5
    assert any("test_compiled_steps.py:" in reason or "steps.py:" in reason for reason in twins.facts["ran_eagerly"])


def test_a_live_tensor_can_be_differentiated_afterwards():
    twins = CompiledTwins(Scripted(keeps_a_live_tensor), strict=False).train(6)
    twins.step(*small_batch()).sum().backward()
    assert twins.trainers[1].other[0].weight.grad.abs().sum() > 0


def descends(t, x, y):
    t.descend(loss := classify(t.net, x, y))
    return loss


class Halving(torch.optim.Optimizer):
    def __init__(self, net):
        super().__init__(net.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= parameter.grad.sign() * self.param_groups[0]["lr"]
        self.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize("make_optimizer", [Halving, lambda net: torch.optim.NAdam(net.parameters())])
def test_an_unknown_optimizer_costs_only_its_step(make_optimizer):
    facts = CompiledTwins(Scripted(descends, make_optimizer)).train(12).facts
    assert facts["scheduled_fraction"] > 0.9
    assert all("optimizer: " in reason for reason in facts["ran_eagerly"]) and facts["ran_eagerly"]


def test_a_scheduler_costs_only_its_step():
    def script(t, x, y):
        t.descend(classify(t.net, x, y))
        t.scheduler.step()

    twins = CompiledTwins(Scripted(script))
    for trainer in twins.trainers:
        trainer.scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizers[0], 0.1, total_steps=30)
    assert twins.train(14).facts["scheduled_fraction"] > 0.9


CHANGES = {
    "rate": lambda t: t.optimizers[0].param_groups[0].update(lr=0.5, weight_decay=0.1),
    "amsgrad and new state": lambda t: (
        t.optimizers[0].state.clear(),
        t.optimizers[0].param_groups[0].update(amsgrad=True),
    ),
    "loaded state": lambda t: t.optimizers[0].load_state_dict(t.optimizers[0].state_dict()),
    "new optimizer": lambda t: t.optimizers.__setitem__(0, torch.optim.SGD(t.net.parameters(), 0.1, 0.9)),
    "frozen layer": lambda t: t.net[0].requires_grad_(False),
    "evaluation mode": lambda t: t.eval(),
    "tensor hook": lambda t: t.net[0].weight.register_hook(lambda gradient: gradient * 0),
    "step hook": lambda t: t.optimizers[0].register_step_post_hook(lambda *_: t.log.append(1)),
    "module hook": lambda t: t.net[0].register_forward_hook(lambda _, __, output: output * 2),
    "new group": lambda t: t.optimizers[0].add_param_group({"params": t.other.parameters()}),
    "new weights": lambda t: setattr(t.net[0].weight, "data", torch.ones(8, 6)),
}


@pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change):
    twins = CompiledTwins(Scripted(descends), strict=False).train(5)
    for trainer in twins.trainers:
        CHANGES[change](trainer)
    twins.train(6)


def test_a_bounded_log_keeps_its_bound():
    twins = CompiledTwins(Scripted(logs_numbers))
    for trainer in twins.trainers:
        trainer.log = collections.deque(maxlen=4)
    assert twins.train(12).facts["scheduled_fraction"] == 1


def test_numpy_arrays_are_inputs():
    def script(t, x, y):
        t.descend(classify(t.net, torch.as_tensor(x).requires_grad_(), torch.from_numpy(y)))
        return torch.tensor(x, dtype=torch.float32).add_(1), torch.as_tensor(x).requires_grad

    trainer = Scripted(script, batch=lambda _: [part.numpy() for part in small_batch()])
    assert CompiledTwins(trainer).train(8).facts["scheduled_fraction"] == 1


def test_a_spent_loss_refuses_a_second_backward_pass_as_in_eager():
    with pytest.raises(RuntimeError, match="a second time"):
        CompiledTwins(Scripted(descends)).train(5).step(*small_batch()).backward()


def test_an_error_before_the_first_update_changes_no_parameter():
    twins = CompiledTwins(Scripted(descends)).train(5)
    with pytest.raises(IndexError, match=r"(?s)Target 9 is out of bounds.*No parameter was updated"):
        twins.step(small_batch()[0], torch.full((5,), 9))
    twins.train(2)


def test_an_error_after_an_update_leaves_the_weights_as_eager_does():
    def script(t, x, y, later):
        t.descend(classify(t.net, x, y))
        t.descend(F.cross_entropy(t.net(x).detach() + t.other(x), later), 1)

    twins = CompiledTwins(Scripted(script, batch=lambda _: (*small_batch(), small_batch()[1])).eval()).train(5)
    batch = (*small_batch(), torch.full((5,), 9))
    for step in (twins.trainers[0].step, twins.step):
        with pytest.raises(IndexError, match="Target 9 is out of bounds"):
            step(*batch)
    torch.testing.assert_close(*(trainer.state_dict() for trainer in twins.trainers))


def test_train_step_holds_derivatives(small_trainer):
    pinn = small_trainer("pinn")
    twins = Twins(pinn.net, pinn.loss_of)
    assert twins.train(10, lambda: pinn.batch(0)).scheduled_fraction == 1


@pytest.mark.parametrize("route", ["step", "backend"])
def test_a_number_that_changes_is_an_input_of_a_step(route):
    def loss_fn(model, x, y, weight, count):
        return classify(model, x, y) * weight + model(x).clamp(max=weight).mean() / count

    twins, calls = Twins(Scripted(None).net, loss_fn, route=route), iter(range(1, 100))
    facts = twins.train(70, lambda: (*small_batch(), (call := next(calls)) / 7, call)).report().to_dict()
    assert facts["hit_rate"] > 0.9
    assert facts["settled"]


def test_a_number_that_cannot_be_an_input_is_reported():
    def script(t, x, y, slope):
        t.descend(F.cross_entropy(F.leaky_relu(t.net(x), slope), y))

    def batch(call):
        return *small_batch(), 1 / (call + 2)

    with pytest.raises(OpweaveError, match=r"number that changes|keeps changing"):
        CompiledTwins(Scripted(script, batch=batch)).train(70)
    with pytest.warns(OpweaveWarning, match=r"number that changes|keeps changing"):
        assert CompiledTwins(Scripted(script, batch=batch), strict=False).train(70).facts["settled"]


def test_evaluation_in_float32_is_rewritten_and_still_right(small_trainer):
    torch.set_default_dtype(torch.float32)
    trainer = small_trainer("evaluation")
    for tensor in trainer.net[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    found = CompiledTwins(trainer, tolerance={"rtol": 1e-4, "atol": 1e-5}).train(8).facts["self_check"]
    assert found["mismatches"] == []
    assert "generated loops" in [entry["name"] for entry in found["close"]]


@pytest.mark.parametrize("obstacle", ["hooks", "sparse gradients"])
def test_python_may_come_between_the_backward_pass_and_the_update(obstacle):
    def program(route):
        model = nn.Sequential(nn.Embedding(7, 4, sparse=obstacle != "hooks"), nn.Linear(4, 4), nn.Tanh())
        optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []
        if obstacle == "hooks":
            model[1].weight.register_hook(lambda gradient: gradient + torch.randn_like(gradient))
            model[1].bias.register_post_accumulate_grad_hook(lambda bias: norms.append(bias.grad.norm()))

        def step(tokens):
            loss = model(tokens).square().mean()
            optimizer.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model[1].parameters(), 0.1)
            optimizer.step()
            return loss, loss.item(), norm

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for _ in range(6):
            loss, *others = step(torch.randint(7, (5,)))
            yield loss.detach(), loss.requires_grad, others, model.state_dict(), list(norms)
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] > 0.8

"""What a compiled step does to optimizers, gradients and Python's objects, and what is done to them between calls."""

import collections
import contextlib
import types

import pytest
import torch
from torch import nn

import opweave

pytestmark = pytest.mark.usefixtures("in_float64")
may_fall_back = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")
shared = types.SimpleNamespace()


class World:
    def __init__(self):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
        self.average = nn.Linear(3, 3).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        self.group, self.weight = self.optimizer.param_groups[0], self.net[0].weight
        self.log, self.other_log, self.kept = [], [], None
        self.recent = collections.OrderedDict(a=1.0, b=2.0, c=3.0)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.meter = type("Meter", (), {"count": 0})()
        shared.net = self.net

    def backward(self, x):
        self.optimizer.zero_grad()
        (loss := self.net(x).square().mean()).backward()
        return loss.detach()

    def descend(self, x):
        loss = self.backward(x)
        self.optimizer.step()
        return loss

    def state(self):
        tensors = [(item.detach().clone(), item.grad) for item in (*self.net.parameters(), *self.average.parameters())]
        moments = self.optimizer.state_dict()["state"]
        return tensors, moments, self.group["lr"], self.log, self.other_log, list(self.recent.values())


def assert_as_eager(script, between=lambda world, call: None, calls=9, **options):
    """`script(world, x)` is the step. Returns opweave's report."""
    endings = []
    for wrap in (lambda function, **_: function, opweave.compile):
        world, results = World(), []
        step = wrap(lambda x, world=world: script(world, x), **options)
        for call in range(calls):
            results.append(step(torch.randn(4, 3)))
            results.append(between(world, call))
        endings.append((results, world.state()))
    torch.testing.assert_close(endings[1], endings[0])
    return step.report().to_dict()


def puts_the_rate_back(world, x):
    usual = world.group["lr"]
    world.group["lr"] = usual * 8
    world.descend(x)
    world.group["lr"] = usual
    world.descend(x)


def doubles_the_rate_for_the_second_update(world, x):
    world.descend(x)
    usual = world.group["lr"]
    world.group["lr"] *= 2
    world.descend(x)
    world.group["lr"] = usual


def clears_the_state(world, x):
    world.descend(x)
    world.optimizer.state.clear()
    world.descend(x)


def reorders(world, x):
    world.recent.move_to_end(next(iter(world.recent)))
    return world.descend(x * next(iter(world.recent.values())))


def assigns_another_type(world, x):
    world.average.bias.data = world.net[0].bias.data.float()
    return world.descend(x)


def replaces_the_data_of_a_gradient(world, x):
    world.net(x).square().mean().backward()
    world.weight.grad.data = world.weight.grad.sign()
    world.optimizer.step()


def measures_its_log_inside_try(world, x):
    world.log.append(1)
    try:
        count = len(world.log)
    except TypeError:
        count = 1
    return world.descend(x / count)


def extends_by_the_special_method(world, x):
    world.log.__iadd__([1])
    return world.descend(x)


def counts_on_its_class(world, x):
    type(world.meter).count += 1
    return world.descend(x / world.meter.count)


@may_fall_back
@pytest.mark.parametrize(
    "script",
    [
        replaces_the_data_of_a_gradient,
        counts_on_its_class,
        extends_by_the_special_method,
        measures_its_log_inside_try,
        puts_the_rate_back,
        doubles_the_rate_for_the_second_update,
        clears_the_state,
        reorders,
        assigns_another_type,
    ],
)
def test_it_ends_as_in_eager(script):
    assert_as_eager(script)


def changes_the_rate_for_one_update(world, x):
    usual, world.group["lr"] = world.group["lr"], 0.5
    world.descend(x)
    world.group["lr"] = usual


def deletes_a_gradient(world, x):
    world.backward(x)
    del world.weight.grad
    world.optimizer.step()
    return world.weight.grad is None


def adds_to_its_log(world, x):
    world.log += [world.descend(x).item()]


def averages_through_data(world, x):
    world.descend(x)
    for average, weight in zip(world.average.parameters(), world.net[0].parameters(), strict=True):
        average.data = 0.9 * average.data + 0.1 * weight.data
    return world.average(x)


def clips_weights_through_data(world, x):
    world.weight.data = world.weight.data.clamp(-0.3, 0.3)
    return world.descend(x)


def counts_in_a_closure(world, x):
    with world.span():
        return world.descend(x)


def give_a_span(world, call):
    log = world.log

    class Span:
        def __enter__(self):
            log.append(1)

        def __exit__(self, *_):
            pass

    if call == 0:
        world.span = Span


@pytest.mark.parametrize(
    "script",
    [
        changes_the_rate_for_one_update,
        deletes_a_gradient,
        adds_to_its_log,
        averages_through_data,
        clips_weights_through_data,
    ],
)
def test_it_is_scheduled_whole(script):
    facts = assert_as_eager(script, strict=True)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


def test_a_method_of_a_local_class_changes_its_closure(monkeypatch):
    monkeypatch.setattr(World, "span", contextlib.nullcontext, raising=False)
    assert assert_as_eager(counts_in_a_closure, give_a_span, strict=True)["scheduled_fraction"] == 1


def test_old_data_stays_as_it_was():
    assert_as_eager(averages_through_data, lambda world, _: world.average.weight.data, strict=True)


def scales_its_loss(world, x):
    world.optimizer.zero_grad()
    world.scaler.scale(world.net(x).square().mean()).backward()
    world.scaler.unscale_(world.optimizer)
    nn.utils.clip_grad_norm_(world.net.parameters(), 0.1)
    world.scaler.step(world.optimizer)
    world.scaler.update()


def reads_a_moment_afterwards(world, x):
    world.descend(x)
    return world.optimizer.state[world.weight]["exp_avg"].norm()


def reads_a_moment_before(world, x):
    state = world.optimizer.state.get(world.weight)
    before = state["exp_avg"].clone() if state else None
    return world.descend(x), before


@pytest.mark.parametrize("script", [scales_its_loss, reads_a_moment_afterwards, reads_a_moment_before])
def test_only_the_update_runs_in_python(script):
    facts = assert_as_eager(script, lambda world, _: world.scaler.get_scale(), calls=12, strict=True)
    assert facts["scheduled_fraction"] > 0.8


def test_a_disabled_scaler_leaves_the_step_whole(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler.__init__, "__defaults__", ("cpu", 1.0, 2.0, 0.5, 9, False))
    assert assert_as_eager(scales_its_loss, strict=True)["scheduled_fraction"] == 1


def test_a_gradient_is_one_object():
    def script(world, x):
        earlier = world.weight.grad
        world.net(x).sum().backward()
        world.net[2].weight.grad = world.kept = world.weight.grad
        return earlier is world.weight.grad, world.weight.grad is world.kept

    def between(world, _):
        same = world.kept is world.weight.grad is world.net[2].weight.grad
        world.net[2].weight.grad = None
        return same

    assert assert_as_eager(script, between, strict=True)["scheduled_fraction"] == 1


def test_a_number_that_an_operator_refuses_after_the_update_leaves_the_gradients():
    world = World()
    step = opweave.compile(lambda x, limit: (world.descend(x), x.float().clamp(max=limit)))
    for limit in (1.0, 2.0, 3.0):
        step(torch.ones(4, 3), limit)
    with pytest.raises(RuntimeError, match="overflow"):
        step(torch.ones(4, 3), 1e300)
    assert world.weight.grad.abs().sum() > 0


def wrap_zero_grad(world):
    inner = world.optimizer.zero_grad
    world.optimizer.zero_grad = lambda: world.log.append(1) or inner()


CHANGES = {
    "a replaced layer": lambda world: world.net.__setitem__(0, nn.Linear(3, 3)),
    "a replaced weight": lambda world: setattr(world.net[2], "bias", nn.Parameter(torch.ones(3))),
    "tied weights": lambda world: setattr(world.net[2], "weight", world.weight),
    "a wrapped zero_grad": wrap_zero_grad,
    "a hidden parameter": lambda world: vars(world.net[0]).update(bias=torch.ones(3)),
    "one list under two names": lambda world: setattr(world, "other_log", world.log),
    "a reordered dictionary": lambda world: world.recent.move_to_end("a"),
}


def logs_twice(world, x):
    world.optimizer.zero_grad()
    (shared.net(x) * next(iter(world.recent.values()))).square().mean().backward()
    world.optimizer.step()
    for number in range(4):
        (world.other_log if number % 2 else world.log).append(number)


@may_fall_back
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change):
    assert_as_eager(logs_twice, lambda world, call: CHANGES[change](world) if call == 5 else None, strict=False)


def test_two_weights_that_are_tied_later_share_their_gradient():
    assert_as_eager(
        lambda world, x: world.net.zero_grad() or world.net(x).sum().backward(),
        lambda world, call: CHANGES["tied weights"](world) if call == 5 else None,
    )


@may_fall_back
@pytest.mark.parametrize("has_break", [False, True])
def test_a_backward_pass_from_another_output_follows_a_write_through_data(has_break):
    def forward(world, x):
        hidden = world.net(x)
        outputs = hidden.sin().sum(), hidden.cos().sum()
        if has_break:
            torch._dynamo.graph_break()
        for weight in world.net.parameters():
            weight.data.mul_(0.9)
        return outputs

    endings = []
    for function in (forward, torch.compile(forward, backend="opweave")):
        world = World()
        for call in range(6):
            function(world, torch.randn(4, 3))[call // 4].backward()
        endings.append(world.state())
    torch.testing.assert_close(*endings)

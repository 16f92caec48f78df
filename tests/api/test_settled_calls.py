"""A settled call is guards and one native call, and still notices whatever changes."""

import copy
import sys
from statistics import median

import pytest
import torch
from three_ways import assert_same_run, stepper
from torch import nn
from torch._dynamo.guards import DeletedGuardManagerWrapper
from twins import Twins, classify, small_batch, small_network

from opweave.capture.dynamo.entrance import CompiledCall
from opweave.search.race import Pace

front_ends = pytest.mark.parametrize("route", ["step", "compile"])
CALLS_TO_SETTLE = 60


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    """Nothing is left to race soon after settling, whatever the machine's noise."""
    monkeypatch.setattr("opweave.search.tuner.refine", lambda _, verdict: returning(verdict))
    monkeypatch.setattr("opweave.search.referee._PACE", Pace(0, 1, 2))
    monkeypatch.setattr("opweave.search.watch.Watch._calls_between_probes", lambda *_, **__: 1e9)
    monkeypatch.setattr("opweave.search.watch.DRIFT", 1e9)


def returning(value):
    return value
    yield


def calls_made_by(step, *batch):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        step(*batch)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call") - 1  # The last one ends the profile.


@front_ends
@pytest.mark.parametrize("depth", [1, 12])
def test_it_makes_at_most_sixty_calls_however_deep_the_model(route, depth):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(depth)), small_network()).double()
    step, batch = stepper(route, model, torch.optim.Adam(model.parameters()), classify, strict=True), small_batch()
    for _ in range(CALLS_TO_SETTLE):
        step(*batch)
    assert median(calls_made_by(step, *batch) for _ in range(9)) <= 60
    assert step.report().to_dict()["calls"] == CALLS_TO_SETTLE + 9


def replace_state(model, optimizer, _):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


CHANGES = {
    "the learning rate": lambda model, optimizer, _: optimizer.param_groups[0].update(lr=0.05),
    "a restart": lambda model, optimizer, _: optimizer.state.clear(),
    "the state's tensors": replace_state,
    "one moment": lambda model, optimizer, _: optimizer.state[model[0].bias].update(exp_avg=model[0].bias.detach() * 2),
    "a weight's data": lambda model, optimizer, _: setattr(model[0].weight, "data", model[0].weight.data * 2),
    "a hook on a weight": lambda model, optimizer, _: model[0].weight.register_hook(lambda gradient: gradient + 1),
    "a step hook": lambda model, optimizer, log: optimizer.register_step_pre_hook(lambda *_: log.append(1)),
    "a frozen layer": lambda model, optimizer, _: model[0].requires_grad_(False),
    "the mode": lambda model, optimizer, _: model.eval(),
}


@front_ends
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_is_noticed(route, change):
    def program(way):
        model, log = small_network(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        step = stepper(way, model, optimizer, classify, **({} if way == "eager" else {"strict": True}))
        for call in range(CALLS_TO_SETTLE + 8):
            if call == CALLS_TO_SETTLE:
                CHANGES[change](model, optimizer, log)
            loss = step(*small_batch(3 if call == CALLS_TO_SETTLE - 6 else 5))
            if call >= CALLS_TO_SETTLE - 8:
                yield loss, model, [weight.grad for weight in model.parameters()], len(log)
        return step

    facts = assert_same_run(program, route)
    assert facts["scheduled_fraction"] > 0.5 or (route, change) == ("compile", "a step hook")


def test_a_step_that_accumulates_and_sets_a_gradient_keeps_its_rhythm():
    def loss_fn(model, x, y):
        model[0].bias.grad = None
        return classify(model, x, y)

    twins = Twins(small_network(), loss_fn, accumulate=2).train(2 * CALLS_TO_SETTLE)
    assert twins.scheduled_fraction == 1


@front_ends
def test_deterministic_mode_gives_eagers_bits(route):
    losses = {}
    torch.use_deterministic_algorithms(True)
    try:
        for way in ("eager", route):
            torch.manual_seed(0)
            model = small_network().float()
            step = stepper(way, model, torch.optim.AdamW(model.parameters(), 0.01), classify)
            losses[way] = [step(torch.randn(5, 6), torch.randint(3, (5,))).item() for _ in range(20)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert losses[route] == losses["eager"] and step.report().to_dict()["scheduled_fraction"] > 0.5


def test_a_step_is_whole_again_after_a_spell_in_deterministic_mode():
    twins = Twins(small_network(), classify).train(CALLS_TO_SETTLE)
    torch.use_deterministic_algorithms(True)
    try:
        twins.train(3)
    finally:
        torch.use_deterministic_algorithms(False)
    assert twins.train(3).scheduled_fraction == 1


def test_the_latest_guards_go_with_their_entry_in_dynamos_cache():
    """Another object may get the address that a guard knew."""
    compiled = CompiledCall(lambda graph: graph, whole=True, earlier=(), stored_as=None)
    arguments = (lambda x: x * 2), (torch.ones(2),), {}
    compiled.through_dynamo(*arguments)
    assert compiled.find(*arguments)
    torch.compiler.reset()
    assert compiled.find(*arguments) is None
    compiled.through_dynamo(*arguments)
    assert compiled.find(*arguments)
    guards = compiled._shortcut._latest_guards
    guards.extra_state.invalidate(guards.cache_entry, DeletedGuardManagerWrapper("an object has died"))
    assert compiled.find(*arguments) is None

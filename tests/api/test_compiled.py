"""What `opweave.compile` takes and returns, and its report."""

import copy
import gc
import json
import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from twins import Twins, classify, settle, small_batch, small_network

import opweave
from opweave import OpweaveError, OpweaveWarning
from opweave.jit.account import Account, Role
from opweave.search.trial import Standing


class Learner:
    def __init__(self):
        self.net = small_network()
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

    @opweave.compile(strict=True)
    def learn(self, x, y, training=True):
        """One step."""
        with torch.set_grad_enabled(training):
            loss = classify(self.net, x, y)
        if training:
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
            self.optimizer.step()
        return loss.item()


@opweave.compile
def doubled(x):
    return x * 2


def facts_of(compiled):
    return json.loads(json.dumps(compiled.report().to_dict()))


def test_each_instance_has_a_state_of_its_own_which_dies_with_it():
    first, second = Learner(), Learner()
    for _ in range(4):
        first.learn(*small_batch())
    second.learn(*small_batch())
    assert [facts_of(learner.learn)["calls"] for learner in (first, second, copy.deepcopy(first))] == [4, 1, 0]
    assert Learner.learn.__doc__ == "One step."
    weights = weakref.ref(first.net[0].weight)
    del first
    gc.collect()
    assert weights() is None


def test_the_report_has_a_row_for_each_graph(tmp_path):
    learner = Learner()
    assert "Nothing has run" in str(learner.learn.report())
    calls = settle(learner.learn)
    assert "clipping" in {op.type for op in learner.learn.report().runs[0].graph.ops}
    learner.learn.save_profile(tmp_path / "profile.json")
    learner.learn.save_trace(tmp_path / "trace.json")
    for _ in range(3):
        learner.learn(*small_batch(2))
    for _ in range(5):
        learner.learn(*small_batch(), training=False)
    facts = facts_of(learner.learn)
    assert [(row["name"], row["calls"]) for row in facts["graphs"]] == [
        ("training, input 5 x 6", calls),
        ("evaluation (training=False), input 5 x 6", 5),
        ("training, input 2 x 6", 3),
    ]
    assert facts["saved_s"] < 0, "a few dozen tiny calls cannot repay their tracing"
    assert str(opweave.report(learner.learn)).startswith("Lost ")
    learner.learn.close()
    assert isinstance(learner.learn(*small_batch()), float)
    assert facts_of(learner.learn) == facts


def test_train_steps_report_has_the_whole_runs_account():
    facts = Twins(small_network()).train(6).train(2, lambda: small_batch(3)).report().to_dict()
    assert [row["calls"] for row in facts["graphs"]] == [6, 2]
    assert facts["saved_s"] < 0


def test_an_account_sums_gains_and_all_set_up():
    class Judge:
        def standing(self):
            return Standing(eager_s=0.3, step_s=0.1, eager_won=False)

    account = Account("training")
    account.one_off_s += 5.0
    for role, seconds, calls in ((Role.SETUP, 1.3, 2), (Role.EAGER, 0.3, 7), (Role.STEADY, 0.2, 50)):
        for _ in range(calls):
            account.add(role, seconds, Judge())
    assert account.saved().seconds == pytest.approx(50 * (0.6 - 0.2) - 2 * (1.3 - 0.6) - 5.0)
    assert account.row()[1:4] == (59, pytest.approx(0.2), pytest.approx(0.6))


@pytest.mark.parametrize(
    ("interval", "words"),
    [((-1.0, 3.0), "no measurable difference"), ((0.5, 3.0), "Saved 1.00 s (500.0 ms to 3.00 s)")],
)
def test_a_saving_is_claimed_only_if_its_whole_interval_is_one(interval, words):
    (compiled := opweave.compile(torch.neg))(torch.ones(1))
    assert words in repr(replace(compiled.report(), saved_s=1.0, saved_s_interval=interval))


def test_a_compiled_module_is_still_that_module():
    model = small_network().eval()
    compiled, (x, _) = opweave.compile(model, strict=True), small_batch()
    assert isinstance(compiled, nn.Sequential)
    assert list(compiled.state_dict()) == list(model.state_dict())
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for _ in range(4):
        torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), list(compiled.parameters())), expected)
    assert facts_of(compiled)["scheduled_fraction"] == 1
    for other in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)), compiled[:]):
        assert torch.equal(other(x), model(x))
    assert compiled.train() is compiled and model.training


def test_a_module_that_is_first_only_evaluated_can_be_trained():
    model = small_network().eval()
    compiled, (x, _) = opweave.compile(model, strict=True), small_batch()
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for _ in range(6):
        compiled(x)
    assert facts_of(compiled)["scheduled_fraction"] == 1
    for _ in range(4):
        torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), list(model.parameters())), expected)
    assert facts_of(compiled)["scheduled_fraction"] == 1


def test_compiled_things_join_their_callers_graph():
    inner, learner = opweave.compile(small_network().eval()), Learner()
    outer = opweave.compile(lambda x, y: (doubled(inner(x)).detach(), learner.learn(x, y)), strict=True)
    x, y = small_batch()
    for _ in range(4):
        torch.testing.assert_close(outer(x, y)[0], inner._orig_mod(x) * 2)
    assert facts_of(outer)["scheduled_fraction"] == 1
    assert facts_of(inner)["calls"] == 1  # The audit's.
    assert pickle.loads(pickle.dumps(doubled)) is doubled


@pytest.mark.parametrize("where", ["closure", "whole step"])
def test_lbfgs(where):
    def fit(wrap):
        torch.manual_seed(0)
        net, (x, y) = small_network().eval(), small_batch(40)
        optimizer = torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def step():
            def closure():
                optimizer.zero_grad()
                (loss := classify(net, x, y)).backward()
                return loss

            closure = wrap(closure) if where == "closure" else closure
            optimizer.step(closure)
            return closure

        run = step if where == "closure" else wrap(step)
        closures = [run() for _ in range(3)]
        return net.state_dict(), closures[-1] if where == "closure" else run

    weights, compiled = fit(opweave.compile)
    torch.testing.assert_close(weights, fit(lambda function: function)[0])
    if where == "closure":
        assert facts_of(compiled)["scheduled_fraction"] == 1
        assert facts_of(compiled)["calls"] > 12
    else:
        assert "Compile its closure" in str(compiled.report())


@pytest.mark.parametrize("module", [__name__, "not_a_module"])
def test_globals_are_the_functions_own_and_not_those_of_a_module_of_that_name(module):
    scope = {"__name__": module, "doubled": torch.tensor(3.0)}
    exec("def scaled(x): return x * doubled", scope)
    compiled = opweave.compile(scope["scaled"], strict=True)
    for factor in (3.0, 3.0, 5.0):
        scope["doubled"] = torch.tensor(factor)
        assert compiled(torch.ones(())) == factor


def test_where_it_cannot_help_it_warns_once_settles_and_steps_aside():
    def count(x, name):
        return x + len(name)

    compiled = opweave.compile(count)
    with pytest.warns(OpweaveWarning, match="keeps changing") as caught:
        results = [compiled(torch.zeros(()), "a" * length).item() for length in range(20)]
    assert results == list(range(20))
    assert len(caught) == 1
    assert compiled.settled
    assert facts_of(compiled)["calls"] == 20
    assert "Nothing is scheduled" in str(compiled.report())


def test_a_cause_comes_with_its_line_and_a_remedy():
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos()

    with pytest.raises(OpweaveError, match=r"test_compiled.py:\d+"):
        opweave.compile(branching, strict=True)(torch.ones(2))
    compiled = opweave.compile(branching)
    with pytest.warns(OpweaveWarning):
        for _ in range(3):
            compiled(torch.ones(2))
    assert "torch.where" in str(compiled.report())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": 3}, "takes a function"),
        ({"schedule": "best"}, "schedule must be"),
        ({"threads": 0}, "threads must be"),
        ({"memory_limit": "much"}, "memory_limit"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(OpweaveError, match=message):
        opweave.compile(**{"fn": abs} | arguments)


def test_short_early_calls_are_not_valued_as_long_later_ones():
    judge, account = (
        SimpleNamespace(standing=lambda: Standing(eager_s=0.02, step_s=0.01, eager_won=False)),
        Account("training"),
    )
    for role, seconds in [(Role.SETUP, 0.01)] * 50 + [(Role.STEADY, 1.0)] * 5:
        account.add(role, seconds, judge)
    assert account.saved().seconds == pytest.approx(50 * 0.01 + 5 * 1.0)

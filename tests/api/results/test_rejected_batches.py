"""A batch that an operator rejects leaves behind what it leaves in eager, under any plan."""

import contextlib
import math

import pytest
import torch
from rejecting import must_be_below, must_be_finite
from stories import may_fall_back
from three_ways import all_routes, assert_same_run, outcome_of, stepper
from torch import distributions, nn
from torch.nn import functional as F

import opweave
from opweave.planners.board import Board
from opweave.search.trial import Trial

CALLS = 9


@pytest.fixture(params=["checks last", "checks first"])
def _hostile_order(request, monkeypatch):
    """The rewritten program, in the order furthest from eager's that its graph allows."""
    is_late = request.param == "checks last"
    checks = ("require", "embedding", "nll_loss_forward", "index", "binary_cross_entropy")

    def search(request):
        variant, whole = len(request.graphs) - 1, request.topology.whole
        ops = request.graphs[variant].ops
        leads_to_check = [op.type in checks for op in ops]
        for number in reversed(range(len(ops))):
            for earlier in ops[number].inputs if leads_to_check[number] else ():
                leads_to_check[earlier] = True
        ranks = [(op.type in checks) if is_late else not leads_to_check[number] for number, op in enumerate(ops)]
        board = Board(request.problem(variant, None), [rank - n / len(ops) for n, rank in enumerate(ranks)], [whole])
        while not board.done:
            board.start(board.take(), whole, 1)
            board.advance()
        while True:
            yield Trial(board.plan("hostile"), variant, (0,) * len(ops))

    monkeypatch.setattr("opweave.search.tuner.search", search)
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)) for _ in range(2))
        self.table = nn.Embedding(4, 4)
        self.register_buffer("average", torch.ones(6, 4))


def batch_for(call):
    """Every third is bad: `probe` has a NaN, and `labels` one that is out of range."""
    x, probe, labels = torch.randn(6, 4), torch.rand(6), torch.randint(4, (6,))
    if call % 3 == 2:
        probe[1], labels[1] = math.nan, 9
    return x, probe, labels


def every_check(model, probe, labels):
    """Several fail, and eager raises the error of the first."""
    must_be_below(labels, 4)
    distributions.Normal(probe, 1.0)
    return model.table(labels).sum()


CHECKS = {
    "assert": lambda model, probe, labels: must_be_finite(probe) or 0,
    "embedding": lambda model, probe, labels: model.table(labels).sum(),
    "several": every_check,
}


def training(loss_fn, **options):
    def program(route):
        model = Network()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
        state = {"calls": 0, "skipped": 0}
        step = stepper(route, model, optimizer, lambda *given: loss_fn(state, *given), **options)
        for call in range(CALLS):
            yield outcome_of(step, *batch_for(call)), model, optimizer, state, torch.is_autocast_enabled("cpu")
        step(*batch_for(0))
        return step

    return program


@pytest.mark.usefixtures("_hostile_order")
@pytest.mark.parametrize(("route", "check"), [("step", "assert"), ("compile", "embedding"), ("backend", "several")])
def test_what_comes_before_the_check_has_happened_and_nothing_after_it(route, check):
    def loss_fn(_, model, x, probe, labels):
        hidden = model.first(x)
        model.average.mul_(0.5)
        checked = CHECKS[check](model, probe, labels)
        model.average.add_(x)
        return hidden.square().mean() + model.second(x).square().mean() + checked

    facts = assert_same_run(training(loss_fn, strict=True), route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


@pytest.mark.usefixtures("_hostile_order")
@pytest.mark.parametrize("counts", [False, True])
def test_an_update_before_the_check_is_applied_and_one_after_it_is_not(counts):
    def program(route):
        model, state = Network(), {"calls": 0}
        first, second = (torch.optim.Adam(part.parameters(), 0.01, eps=1e-3) for part in (model.first, model.second))

        def step(x, _, labels):
            if counts:
                state["calls"] += 1
            first.zero_grad()
            model.first(x).square().mean().backward()
            first.step()
            second.zero_grad()
            F.cross_entropy(model.second(x), labels).backward()
            second.step()

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for call in range(CALLS + 1):
            yield outcome_of(step, *batch_for(call)), model, first, second, state
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] == 1


def test_gradients_from_before_the_check_stay():
    def program(route):
        model = Network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, _, labels):
            model.first(x).square().mean().backward()
            F.cross_entropy(model.second(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for call in range(CALLS + 1):
            yield outcome_of(step, *batch_for(call)), model
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] == 1


def counts_first(state, model, x, _, labels):
    state["calls"] += 1
    model.average.data.mul_(0.5)
    return F.cross_entropy(model.first(x), labels) * state["calls"]


def catches(state, model, x, _, labels):
    hidden = model.first(x)
    try:
        hidden = hidden + model.table(labels)
    except (KeyError, IndexError):
        state["skipped"] += 1
    return model.second(hidden).square().mean()


def cleans_up(state, model, x, _, labels):
    try:
        return F.cross_entropy(model.first(x), labels)
    finally:
        state["calls"] += 1


def suppresses(_, model, x, __, labels):
    hidden = model.first(x)
    with contextlib.suppress(IndexError):
        hidden = hidden + hidden[:4][labels]
    return hidden.square().mean()


@may_fall_back
@all_routes
@pytest.mark.parametrize("loss_fn", [counts_first, catches, cleans_up, suppresses])
def test_python_round_the_check_runs_as_in_eager(loss_fn, route):
    facts = assert_same_run(training(loss_fn), route)
    assert route == "backend" or loss_fn is suppresses or not facts["ran_eagerly"]


def test_a_handler_for_other_errors_costs_no_graph_break():
    def loss_fn(_, model, x, __, labels):
        try:
            return F.cross_entropy(model.first(x), labels)
        except (TypeError, KeyError):
            return None

    assert not assert_same_run(training(loss_fn), "backend")["ran_eagerly"]


@pytest.mark.parametrize("route", ["step", "backend"])
def test_an_error_inside_with_leaves_no_mode_on(route):
    def loss_fn(_, model, x, __, labels):
        with torch.no_grad(), torch.autocast("cpu"):
            target = model.table(labels)
        return (model.first(x) - target).square().mean()

    def program(way):
        model = Network()
        step = stepper(way, model, torch.optim.SGD(model.parameters(), 0.1), lambda *given: loss_fn(None, *given))
        for call in (2, 0, 2, 0, 2, 0):  # While it is recorded, checked and run.
            yield outcome_of(step, *batch_for(call)), model, torch.is_autocast_enabled("cpu")
        return step

    assert_same_run(program, route)


def test_a_changing_number_that_its_type_cannot_hold_fails_where_eager_does():
    def program(route):
        model = Network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, marker):
            optimizer.zero_grad()
            model.first(x).square().mean().backward()
            marked = torch.where(x > 0, x.abs().to(torch.uint8), marker)
            optimizer.step()
            return marked

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for marker in (4, 2, 3, 15, 5, 6, 300, 7, 8):
            yield outcome_of(step, torch.randn(6, 4), marker), model, [p.grad for p in model.first.parameters()]
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] == 1


@all_routes
@pytest.mark.parametrize(
    ("use", "numbers"),
    [
        (lambda x, number: F.pad(x.half(), (1, 0), value=number), [6, 7, 5, 3, 25, 2**24, 7]),
        (lambda x, number: F.pad(x.half(), (1, 0), value=number), [1e6, 1e6, 1e6]),
        (lambda x, number: x.clone().add_(number), [0.9, 0.5, 0.3, 0.5 + 1j, 0.2]),
        (lambda x, number: torch.add(x, x, alpha=number), [False, False, 2]),
    ],
    ids=["changing", "too large", "complex", "boolean"],
)
def test_changes_stay_that_were_made_before_an_operator_refused_a_number(route, use, numbers):
    def program(route):
        model, log = Network(), []

        def loss_fn(model, x, number):
            log.append(1)
            hidden = model.first(x)
            model.average = hidden.detach().mean()
            return hidden.square().mean() + use(x, number).sum()

        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        for number in numbers:
            yield outcome_of(step, torch.randn(6, 4), number), model, len(log)
        return step

    assert_same_run(program, route)


def test_a_log_keeps_its_entry_when_a_small_model_rejects_the_batch_after_its_update():
    def program(route):
        model, log = Network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, divisor):
            optimizer.zero_grad()
            model.first(x).square().mean().backward()
            optimizer.step()
            log.append(1)
            return torch.ones(1, dtype=torch.long) // divisor

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for divisor in (1, 2, 1, 3, 0, 2, 0, 1):
            yield outcome_of(step, torch.randn(6, 4), torch.tensor(divisor)), model, len(log)
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] == 1


@pytest.mark.parametrize("assigns", [False, True])
def test_gradients_and_new_data_from_before_the_check_are_there(assigns):
    def program(route):
        model = Network()
        optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), model.first[0].weight

        def step(x, _, labels):
            optimizer.zero_grad()
            model.first(x).square().mean().backward()
            if assigns:
                weight.data = weight.data * 0.9
            looked_up = model.table(labels).detach()
            optimizer.step()
            return looked_up

        step = step if route == "eager" else opweave.compile(step, strict=True)
        for call in range(CALLS + 1):
            yield outcome_of(step, *batch_for(call)), model, weight.grad
        return step

    assert assert_same_run(program, "compile")["scheduled_fraction"] == 1


def test_a_complex_loss_is_refused_as_in_eager():
    model = nn.Linear(2, 1)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), lambda model, x: model(x).sum() * 1j)
    with pytest.raises(RuntimeError, match="real loss"):
        step(torch.ones(2))
    assert model.weight.grad is None


@may_fall_back
def test_a_stored_leaf_keeps_its_flag_from_the_first_call():
    model, stored = nn.Linear(2, 1), {}

    def loss_fn(model, x):
        stored["leaf"] = (x + 1).requires_grad_()
        return model(x).sum()

    opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)(torch.ones(2))
    assert stored["leaf"].requires_grad

"""What Dynamo cannot trace runs as in eager, and costs no more than it must."""

import contextlib
import logging
import warnings

import numpy as np
import pytest
import torch
from stories import may_fall_back
from three_ways import all_routes, assert_same_run, outcome_of, stepper
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import opweave


def trained(loss_fn, batches, make_model=lambda: nn.Linear(4, 3), **options):
    def program(route):
        model = make_model()
        step = stepper(route, model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, **options)
        for batch in batches():
            yield outcome_of(step, *batch), model
        return step

    return program


def traces_during(action):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    action()
    return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before


@may_fall_back
@all_routes
def test_a_branch_on_a_size_that_depends_on_the_data(route):
    def loss_fn(model, x):
        chosen = x[x[:, 0] > 0.5]
        return model(chosen).sum() if len(chosen) else model(x).sum()

    assert_same_run(trained(loss_fn, lambda: [(torch.full((3, 4), call % 2.0),) for call in range(5)]), route)


@may_fall_back
@all_routes
def test_a_fault_inside_dynamo_runs_the_step_eagerly(route, monkeypatch):
    def fails(*_):
        raise AssertionError("inside Dynamo")

    monkeypatch.setattr("torch._dynamo.variables.TensorVariable.method_dim", fails, raising=False)
    assert_same_run(trained(lambda model, x: model(x).sum() * x.dim(), lambda: [(torch.ones(4),)] * 5), route)


@pytest.mark.parametrize(
    "context", [lambda: FlopCounterMode(display=False), lambda: torch._dynamo.config.patch(disable=True)]
)
@pytest.mark.parametrize("route", ["step", "compile"])
def test_where_dynamo_traces_nothing_the_step_runs_once(route, context):
    with context():
        assert_same_run(trained(lambda model, x: model(x).sum(), lambda: [(torch.ones(4),)] * 3), route)


def classify(model, x, y, dim=1):
    if y is False:
        logging.getLogger(__name__).info("a batch without labels")
        raise ValueError("no labels")
    return F.cross_entropy(model(x).log_softmax(dim), y)


@pytest.mark.parametrize(
    ("route", "strict"), [("step", False), ("step", True), ("compile", False), ("compile", True), ("backend", False)]
)
def test_bad_batches_raise_eagers_errors_and_the_step_stays_whole(route, strict):
    def batches():
        x, y = torch.randn(5, 4), torch.randint(3, (5,))
        bad = [(x, None), (x, y, 7), (x,), ("text", y), (x[:, :3], y)]
        if not strict and route != "backend":
            bad.append((x, False))
        return [(x, y), (x, y), *bad, (x, y), (x, y), (x, y)]

    facts = assert_same_run(trained(classify, batches, strict=strict), route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


@may_fall_back
@pytest.mark.parametrize("wrap", [opweave.compile, lambda function: torch.compile(function, backend="opweave")])
def test_a_leaf_that_is_made_before_a_graph_break_stays_one(wrap):
    model = nn.Linear(2, 1)

    def attack(x):
        moved = x.clone().requires_grad_()
        score = model(moved).sum() if x.sum() >= 0 else -model(moved).sum()
        score.backward()
        return moved

    compiled = wrap(attack)
    for _ in range(5):
        moved = compiled(torch.ones(2))
        assert moved.is_leaf and torch.equal(moved.grad, model.weight[0])


@may_fall_back
def test_a_leaf_that_is_made_beside_hooked_weights_gets_its_gradient():
    model = nn.Linear(2, 1)
    model.weight.register_hook(lambda gradient: gradient * 2)

    @opweave.compile
    def attack(x):
        moved = x.clone().requires_grad_()
        model(moved).sum().backward()
        return moved

    for _ in range(7):
        moved = attack(torch.ones(2))
        assert moved.is_leaf and torch.equal(moved.grad, model.weight[0])


@pytest.mark.parametrize(
    ("route", "make_layer"),
    [("step", lambda: nn.LSTM(4, 4, batch_first=True)), ("compile", lambda: nn.GRU(4, 4, bidirectional=True))],
)
def test_a_recurrent_layer_is_traced_once_for_all_lengths(route, make_layer):
    program = trained(
        lambda model, x: model[1](model[0](x))[0].contiguous().view(-1).square().mean(),
        lambda: [(torch.randint(9, (size, size + 1)),) for size in range(2, 10)],
        lambda: nn.ModuleList([nn.Embedding(9, 4), make_layer()]),
    )
    assert traces_during(lambda: assert_same_run(program, route)) <= 3


def test_a_loop_over_time_steps_is_not_traced_for_every_length():
    program = trained(
        lambda model, x: sum(model(row).square().sum() for row in x) / 100,
        lambda: [(torch.randn(length, 4),) for length in range(2, 14)],
    )
    with pytest.warns(opweave.OpweaveWarning, match="Pad to a few sizes"):
        assert traces_during(lambda: assert_same_run(program, "step")) <= 4


def test_the_backend_schedules_every_model_of_a_sweep():
    with torch._dynamo.config.patch(recompile_limit=2):
        for activation in (nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU):
            model = torch.compile(nn.Sequential(nn.Linear(2, 2), activation()), backend="opweave")
            for _ in range(3):
                model(torch.ones(2)).sum().backward()
            assert opweave.report(model).to_dict()["scheduled_fraction"] == 1


def test_the_backend_warns_at_the_users_line_when_a_function_keeps_changing():
    compiled = torch.compile(lambda x, name: x + len(name), backend="opweave")
    with torch._dynamo.config.patch(recompile_limit=2), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.zeros(()), "a" * count).item() for count in range(4)] == [0, 1, 2, 3]
    (warning,) = [item for item in caught if item.category is opweave.OpweaveWarning]
    assert "keeps changing" in str(warning.message) and warning.filename == __file__


def test_fullgraph_gives_eagers_result_where_a_graph_would_not():
    compiled = torch.compile(
        lambda x: x + torch.from_numpy(np.arange(2, dtype=np.uint8) - 1) + np.random.rand(),
        backend="opweave",
        fullgraph=True,
    )
    np.random.seed(0)
    with pytest.warns(opweave.OpweaveWarning, match="NumPy"):
        results = [compiled(torch.zeros(2))[0].item() for _ in range(3)]
    np.random.seed(0)
    assert results == pytest.approx(255 + np.random.rand(3))


def test_a_backend_that_calls_ours_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setattr("opweave.api.backend._unavailable.warned", set())
    ours = torch._dynamo.lookup_backend("opweave")
    compiled = torch.compile(lambda x: x + np.random.rand(), backend=lambda graph, inputs: ours(graph, inputs))
    np.random.seed(0)
    with pytest.warns(opweave.OpweaveWarning, match="another backend"):
        result = compiled(torch.zeros(()))
    np.random.seed(0)
    assert result.item() == pytest.approx(np.random.rand())


def test_a_compiled_optimizer_step_is_eagers_own():
    weights = []
    for wrap in (lambda function: function, lambda function: torch.compile(function, backend="opweave")):
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.1)
        step = wrap(lambda optimizer=optimizer: optimizer.step())
        for call in range(3):
            weight.grad = torch.arange(3.0, dtype=torch.float64) + call
            step()
        weights.append(weight)
    assert torch.equal(*weights)


@pytest.mark.parametrize("mode", [torch.inference_mode, contextlib.nullcontext])
def test_copies_that_may_be_views_are_scheduled(mode):
    norm = nn.BatchNorm1d(12)

    def function(x):
        return norm(x.transpose(1, 2).contiguous().to(torch.float64).permute(0, 2, 1).reshape(2, -1).float()).detach()

    compiled = opweave.compile(function, strict=True)
    with mode():
        for _ in range(4):
            x = torch.randn(2, 3, 4)
            torch.testing.assert_close(compiled(x), function(x), rtol=1e-3, atol=1e-3)
    assert compiled.report().to_dict()["scheduled_fraction"] == 1


@all_routes
def test_complex_products_are_scheduled(route):
    def loss_fn(model, x):
        weight = torch.view_as_complex(model.weight.view(2, 3, 3, 2))
        spectrum = torch.einsum("bi,mio->mbo", torch.fft.rfft(x), weight)
        return torch.fft.irfft(torch.bmm(spectrum * 1j, weight.mH)).square().mean()

    facts = assert_same_run(trained(loss_fn, lambda: [(torch.randn(5, 4),)] * 4, lambda: nn.Linear(6, 6)), route)
    assert facts["scheduled_fraction"] == 1 and not facts["ran_eagerly"]


def test_an_input_that_comes_back_from_a_whole_step_is_that_very_object():
    model = nn.Linear(2, 1)
    step = stepper("step", model, torch.optim.SGD(model.parameters()), lambda m, x: (m(x).sum(), x.contiguous()))
    for _ in range(4):
        assert step(x := torch.ones(2))[1] is x

"""The rewritten program, with each choice of kernels, against eager PyTorch in float32."""

import gc
import itertools
import math
import random
import weakref

import pytest
import torch
from random_programs import OPERATIONS, SHAPE, RandomProgram, random_plan
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins

from opweave.capture.evaluation import evaluate
from opweave.capture.program import Instruction, Ref
from opweave.rewrites.pointwise import _same_or_apart
from opweave.search.trial import Trial


@pytest.fixture(autouse=True)
def always_rewritten(monkeypatch):
    """Every step runs the last variant, with the next kernels, under a random plan."""
    generator = random.Random(0)

    def search(request):
        variant, graph = len(request.graphs) - 1, request.graphs[-1]
        for turn in itertools.count():
            kernels = tuple(turn % op.kernels for op in graph.ops)
            yield Trial(random_plan(graph, request.topology, generator), variant, kernels)

    monkeypatch.setattr("opweave.search.tuner.search", search)
    monkeypatch.setattr("opweave.search.request._DEFAULT_MEMORY_FACTOR", 100)
    monkeypatch.setattr("opweave.runtime.cpu.variants.MEMORY_FACTOR", 100)


def compare(model, loss_fn, make_batch, route="step", tolerance=2e-4):
    """The weights stay as they are, so that errors do not grow. Returns the types of the operators that ran."""
    twins = Twins(
        model.float(),
        loss_fn,
        lambda model: torch.optim.SGD(model.parameters(), 0),
        route,
        {"rtol": tolerance, "atol": tolerance, "equal_nan": True},
    )
    for _ in range(5):
        twins.train(1, make_batch)
    assert twins.scheduled_fraction == 1
    return [op.type for run in twins.report().runs for op in run.graph.ops]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lstm", "pack"),
        ("gpt2", "mul+pow+add+tanh"),
        ("mobilenet", "hardtanh_backward+native_batch_norm_backward"),
        ("resnet50", "native_batch_norm+add_+relu_"),
        ("dcgan", "leaky_relu_backward+native_batch_norm_backward"),
        ("densenet", "threshold_backward+native_batch_norm_backward"),
    ],
)
def test_the_benchmarks_architectures(name, expected, small_workload):
    workload = small_workload(name)
    assert expected in compare(workload.model, workload.loss_fn, workload.make_batch, tolerance=1e-3)


CHAINS = [
    lambda model, a, b: F.gelu(a) * F.silu(b) - 0.5,
    lambda model, a, b: F.gelu(a, approximate="tanh").add(b, alpha=-2).tanh_(),
    lambda model, a, b: (1 - a.tanh() ** 3) / (b.sigmoid() + 1),
    lambda model, a, b: F.hardtanh(a + b, inplace=True) - F.leaky_relu(-b, 0.1),
    lambda model, a, b: (a.tanh() * model.norm.weight[:, None, None]).exp() * b[..., :1].tanh(),
    lambda model, a, b: F.relu6(model.norm(model.conv(a)), inplace=True),
    lambda model, a, b: F.leaky_relu(model.norm(model.conv(a)), 0.3),
    lambda model, a, b: (model.conv(b) + model.norm(model.conv(a))).relu(),
    lambda model, a, b: model.norm(model.conv(a)).add_(b).relu_(),
    lambda model, a, b: (normal := model.norm(model.conv(a))).relu() + normal,
    lambda model, a, b: F.hardtanh(normal := model.norm(model.conv(a))).mul_(2) + normal.detach(),
    lambda model, a, b: F.avg_pool2d(model.conv(a), 3, 1, 1).log_softmax(-1),
    lambda model, a, b: torch.cat(
        [(parts := (a + b).unsafe_chunk(2, 3))[0].sigmoid_(), parts[1].tanh_() * parts[0]], 3
    ),
]


@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed, route):
    generator = random.Random(f"fused {seed} {route}")
    model = RandomProgram(generator, OPERATIONS + CHAINS * 2)
    types = compare(model, lambda model, x: model(x), lambda: [torch.randn(SHAPE)], route, tolerance=1e-3)
    assert any("+" in kind for kind in types)


def test_activations_agree_over_the_whole_range():
    edges = torch.tensor([0, 1e-30, 1e-6, 1e-3, 9.9, 10.1, 87, 88.5, 89.5, 103, 105, 1e10, math.inf, math.nan])
    x = torch.cat([edges, -edges, torch.linspace(-12, 12, 2001)])
    relative = (torch.exp, torch.tanh, torch.sigmoid, F.silu, F.relu, F.relu6, F.leaky_relu)
    # A lone exact GELU would stay PyTorch's.
    absolute = (lambda x: F.gelu(x * 1), lambda x: F.gelu(x, approximate="tanh"))

    def loss_fn(model, x):
        return model.layer.bias.sum(), *(function(x) for function in relative + absolute)

    twins = Twins(Lambda(None, layer=nn.Linear(1, 1)).float(), loss_fn)
    actual, expected = [twins.step(x) for _ in range(3)][-1][1:], loss_fn(twins.models[0], x)[1:]
    assert twins.report().to_dict()["rewrites"] == ["fused element-wise"]
    torch.testing.assert_close(actual[:-2], expected[:-2], rtol=1e-6, atol=1e-44, equal_nan=True)
    finite = x.isfinite()  # At infinity, PyTorch's own kernels differ among themselves.
    torch.testing.assert_close(
        [y[finite] for y in actual[-2:]], [y[finite] for y in expected[-2:]], rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize(("steps", "batch", "width", "products"), [(5, 2, 16, 2), (7, 100, 210, 8)])
def test_a_cells_weight_gradients_become_few_products(cell, steps, batch, width, products):
    def unrolled(model, x):
        state, total = None, 0
        for row in x:
            state = model.cell(row, state)
            total = total + (state[0] if cell is nn.LSTMCell else state).square().mean()
        return total

    model = Lambda(unrolled, cell=cell(width, width))
    types = compare(model, lambda model, x: model(x), lambda: [torch.randn(steps, batch, width)])
    assert types.count("mm") == (steps - 1) + products  # The first step has no input gradient.


def test_chunks_are_apart_only_if_they_share_no_element():
    generator, verdicts = random.Random(0), set()
    for _ in range(3000):
        sizes, strides = ([generator.randint(1, most) for _ in range(3)] for most in (3, 14))
        a, b = (Ref(0, torch.float32, offset, tuple(sizes), tuple(strides)) for offset in (0, generator.randint(1, 20)))
        places = {sum(map(int.__mul__, index, strides)) for index in itertools.product(*map(range, sizes))}
        verdicts.add(apart := _same_or_apart(a, b))
        assert not apart or places.isdisjoint(place + b.offset for place in places), (a, b)
    assert verdicts == {True, False}


def test_evaluating_an_instruction_keeps_no_operand_until_a_collection():
    """A dry run would otherwise hold every tensor that it has ever made."""
    ref, operands = Ref(0, torch.float32, 0, (3,), (1,)), {0: torch.ones(3)}
    seen = weakref.ref(operands[0])
    gc.disable()
    try:
        evaluate(Instruction(torch.ops.aten.neg.default, (ref,), (ref,)), lambda own, given=operands: given[own.buffer])
        del operands
        assert seen() is None
    finally:
        gc.enable()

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

from opweave.ir.evaluation import evaluate
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import same_or_apart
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


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.Conv2d(16, 16, 7, 2, 3),
        lambda: nn.Conv2d(16, 16, 1, 2),
        lambda: nn.Conv2d(16, 16, 4, 4),
        lambda: nn.Conv2d(16, 16, (1, 7), padding=(0, 3)),
        lambda: nn.Conv2d(16, 16, 3, padding=6, dilation=6),
        lambda: nn.Conv2d(16, 16, 5, 2, 2, groups=16),
        lambda: nn.ConvTranspose2d(16, 16, 4, 2, 1),
        lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
)
def test_ordinary_layers_stay_in_channels_last(make_layer):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), make_layer(), nn.Conv2d(16, 4, 1))
    types = compare(model, lambda model, x: model(x).square().mean(), lambda: [torch.randn(2, 3, 8, 8)])
    assert "+".join(types).split("+").count("clone") == 2  # Of the batch, and of the loss's gradient.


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
    assert twins.report().to_dict()["rewrites"] == ["generated loops"]
    torch.testing.assert_close(actual[:-2], expected[:-2], rtol=1e-6, atol=1e-44, equal_nan=True)
    finite = x.isfinite()  # At infinity, PyTorch's own kernels differ among themselves.
    torch.testing.assert_close(
        [y[finite] for y in actual[-2:]], [y[finite] for y in expected[-2:]], rtol=1e-6, atol=1e-6
    )


def test_activations_at_their_limits_and_at_negative_zero():
    x = torch.tensor([-0.0, 0, -1, 1, 6, 3, -7, 7]).repeat(8)

    def loss_fn(model, x):
        values = [function(x * model.layer.weight) for function in (F.relu, F.relu6, F.hardtanh, F.leaky_relu)]
        return sum(values).sum(), *(1 / value.detach() for value in values)

    model = Lambda(None, layer=nn.LayerNorm(len(x), bias=False))  # For its weights of 1.
    compare(model, loss_fn, lambda: [x], tolerance=1e-7)


@pytest.mark.parametrize("taps", [(3, 3), (5, 5), (1, 3)])
def test_a_fill_value_that_tanh_saturates_leaves_the_gradient_alone(taps):
    model = nn.Sequential(nn.Conv2d(16, 16, taps, padding="same"), nn.Tanh(), nn.Conv2d(16, 1, 1))
    fills = itertools.chain([0, 0], itertools.repeat(1e20))  # It first comes after the self-check.

    def make_batch():
        x = torch.randn(2, 16, 14, 14)
        x[0, :, 6, 6] = next(fills)
        return [x]

    compare(model, lambda model, x: model(x).square().mean(), make_batch, tolerance=1e-5)


@pytest.mark.parametrize("taps", [3, 5, 7])
def test_convolutions_and_pooling_count_a_mask_exactly(taps):
    def loss_fn(model, x):
        y, present = model(x), (x != 0).float()
        counts = F.conv2d(present, torch.ones_like(model.weight), padding=taps // 2)
        shares = F.avg_pool2d((counts == 16 * taps**2).float(), taps, 1, taps // 2)
        return (y * (shares == 1)).square().mean(), counts.frac() == 0, shares == 1

    def make_batch():
        return [torch.randn(2, 16, 20, 20).index_fill(2, torch.randint(3, (1,)), 0)]

    compare(nn.Conv2d(16, 16, taps, padding=taps // 2), loss_fn, make_batch, tolerance=1e-5)


def test_a_binary_network_breaks_its_ties_as_eager_does():
    def loss_fn(model, x):
        signs = model.weight + (model.weight.sign() - model.weight).detach()
        return F.max_pool2d(F.conv2d(x, signs, padding=1).relu(), 2).sum()

    model = nn.Conv2d(16, 16, 3, bias=False)
    model.weight.data = torch.randint(2, model.weight.shape) - 0.5
    compare(model, loss_fn, lambda: [torch.randn(2, 16, 12, 12).sign()], tolerance=0)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_updates_from_huge_faint_and_zero_gradients(name):
    gradient = torch.tensor([0, 1, -3, 1e-30, 1e-20, 1e-8, 1e18, -1e20, 1e30, math.inf, math.nan]).repeat(3)
    twins = Twins(
        nn.LayerNorm(len(gradient), bias=False),
        lambda model, x: torch.dot(model.weight, x),
        lambda model: getattr(torch.optim, name)(model.parameters(), 0.01),
        tolerance={"rtol": 1e-5, "atol": 1e-43, "equal_nan": True},
    )
    assert twins.train(5, lambda: [gradient]).scheduled_fraction == 1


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
        verdicts.add(apart := same_or_apart(a, b))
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

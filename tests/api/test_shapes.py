"""Changing shapes: shared searches, programs for any lengths, and rare shapes."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import Lambda, Twins, small_batch, small_network

import opweave
from opweave.jit.shapes import MOST_SHAPES, ShapeTable
from opweave.runtime.cpu.runner import CpuRunner

both_routes = pytest.mark.parametrize("route", ["step", "backend"])
# Multiples of 8 come first, so that a rule which rounds would look like a polynomial.
LENGTHS = [12, 8, 16, 24, 40, 32, 9, 13, 18, 23, 27, 31, 39, 50, 45, 5, 6]


def attend(m, x):
    heads = m.layer(x).unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)


POLYNOMIAL = {
    "attention": attend,
    "shifts": lambda m, x: m.layer(x)[:, 1:] * x[:, :-1] + m.layer(x[:, -1:]).mean(1, keepdim=True),
    "positions": lambda m, x: m.layer(x) * torch.arange(x.shape[1]).flip(0)[:, None] / x.shape[1],
    "convolution": lambda m, x: F.dropout(m.convolution(x[:, None]).relu(), 0.2).flatten(1),
}
IRREGULAR = {
    "halves": lambda m, x: m.layer(x)[:, x.shape[1] // 2 :],
    "remainder": lambda m, x: m.layer(x) * (1 + x.shape[1] % 8),
    "stride": lambda m, x: m.layer(x)[:, ::4],
    "root": lambda m, x: m.layer(x) / x.shape[1] ** 0.5,
    "cap": lambda m, x: m.layer(x).roll(min(abs(x.shape[1] - 20), 4), 1) * x,
    "branch": lambda m, x: m.layer(x) * (2 if x.shape[1] % 8 else 1),
    "pooling": lambda m, x: F.adaptive_avg_pool1d(m.layer(x).mT, 4),
    "recurrence": lambda m, x: m.recurrent(x)[0],
}
IS_OLDER_TORCH = torch.__version__ < "2.13"
FIXES_LENGTHS = "torch 2.11's matmul fixes a symbolic length, and its pooling the length's parity"
needs_symbolic_shapes = pytest.mark.skipif(IS_OLDER_TORCH, reason=FIXES_LENGTHS)


@both_routes
@pytest.mark.parametrize("kind", POLYNOMIAL | IRREGULAR)
def test_lengths_never_seen(kind, route):
    if kind == "attention" and IS_OLDER_TORCH:
        pytest.skip(FIXES_LENGTHS)
    layers = {"layer": nn.Linear(4, 4), "convolution": nn.Conv2d(1, 3, 3), "recurrent": nn.GRU(4, 4, batch_first=True)}
    model = Lambda((POLYNOMIAL | IRREGULAR)[kind], **layers)
    twins, lengths = Twins(model, lambda model, x: model(x).sin().mean(), route=route), iter(LENGTHS)

    def make_batch():
        return [torch.randn(3, next(lengths), 4, dtype=torch.float64)]

    twins.train(12, make_batch)
    assert kind in ("pooling", "recurrence", "branch", "cap") or twins.scheduled_fraction == 1
    twins.train(len(LENGTHS) - 12, make_batch)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@needs_symbolic_shapes
def test_padded_text_is_scheduled_at_lengths_never_seen(name, small_workload):
    workload, generator = small_workload(name), random.Random(0)
    workload.model.config.n_positions = 40
    if name == "gpt2":
        workload.model.transformer.wpe = nn.Embedding(40, 16)

    def make_batch():
        tokens = torch.randint(50, (2, generator.randint(4, 40)))
        return tokens, tokens.clone() if name == "gpt2" else torch.randint(2, (2,))

    twins = Twins(workload.model.double(), workload.loss_fn, lambda model: torch.optim.SGD(model.parameters(), 0.01))
    facts = twins.train(70, make_batch).report().to_dict()
    assert facts["settled"]
    assert facts["hit_rate"] > 0.75


@both_routes
def test_lengths_far_from_the_usual_get_a_plan_only_once_they_recur(route, monkeypatch):
    monkeypatch.setattr("opweave.jit.program_cache._SLOW_TO_PREPARE", 0)
    prepared, prepare = [], CpuRunner.__init__
    monkeypatch.setattr(CpuRunner, "__init__", lambda *args: prepared.append(prepare(*args)))
    twins = Twins(
        nn.Sequential(nn.Linear(64, 64), nn.Tanh()).double(), lambda m, x: m(x).sum(), sgd, route, strict=False
    )

    def plans_after(*rows):
        for count in rows:
            twins(torch.randn(count, 64, dtype=torch.float64))
        return len(prepared)

    usual = plans_after(*range(20, 30))
    assert plans_after(3000, 3001, 3002) == usual
    assert plans_after(3003, 3004) == usual + 1
    twins.assert_alike()


@both_routes
def test_changing_shapes_share_one_search(route):
    sizes = itertools.cycle([8, 8, 7, 8, 9, 6])
    twins = Twins(small_network(), route=route).train(60, lambda: small_batch(next(sizes)))
    facts = twins.report().to_dict()
    assert facts["settled"]
    assert facts["hit_rate"] > 0.9


@both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@needs_symbolic_shapes
def test_several_sizes_that_never_recur_are_scheduled(route, dtype):
    def translate(m, source, target):
        scores = m.query(target) @ m.key(source).mT / source.shape[1] ** 0.5
        return F.gelu(scores.softmax(-1) @ source + target) * 2

    model = Lambda(translate, query=nn.Linear(4, 4), key=nn.Linear(4, 4)).to(dtype)
    twins = Twins(model, lambda m, *batch: m(*batch).sin().mean(), sgd, route, tolerance={"rtol": 1e-4, "atol": 1e-5})
    sizes = iter(random.Random(0).sample(list(itertools.product(range(2, 9), range(2, 30), range(2, 30))), 60))

    def make_batch():
        rows, *lengths = next(sizes)
        return [torch.randn(rows, length, 4, dtype=dtype) for length in lengths]

    assert twins.train(60, make_batch).report().to_dict()["hit_rate"] > 0.85


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


@needs_symbolic_shapes
def test_images_of_any_size_keep_their_rewrites():
    layers = nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.SiLU()
    tolerance, generator = {"rtol": 1e-3, "atol": 1e-4}, random.Random(0)
    twins = Twins(nn.Sequential(*layers), lambda model, x: model(x).square().mean(), sgd, tolerance=tolerance)
    twins.train(40, lambda: [torch.randn(generator.randint(2, 4), 3, *generator.sample(range(12, 24), 2))])
    facts = twins.report().to_dict()
    assert facts["hit_rate"] > 0.8
    assert facts["self_check"]["mismatches"] == []
    assert "fused batch norm" in [
        entry["name"] for kind in ("close", "sensitive") for entry in facts["self_check"][kind]
    ]


def test_forward_passes_of_several_shapes_may_await_their_backward_passes():
    model = small_network().eval()
    compiled = torch.compile(model, backend="opweave")
    for first in range(2, 20, 2):
        batches = [small_batch(first)[0], small_batch(first + 1)[0]]
        losses = (sum(net(x).square().sum() for x in batches) for net in (compiled, model))
        torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    assert opweave.report(model).to_dict()["hit_rate"] > 0.6


def test_a_memory_limit_gives_each_shape_a_plan_of_its_own():
    sizes = itertools.count(2)
    twins = Twins(small_network(), memory_limit="1GiB").train(20, lambda: small_batch(next(sizes)))
    assert twins.scheduled_fraction == 1


def test_rare_shapes_without_a_general_program_run_the_cheap_way(monkeypatch):
    monkeypatch.setattr("opweave.jit.program_cache.generalised", lambda *_: None)
    sizes = itertools.count(2)
    with pytest.warns(opweave.OpweaveWarning, match="new shapes"):
        facts = Twins(small_network()).train(60, lambda: small_batch(next(sizes))).report().to_dict()
    assert facts["hit_rate"] == 0
    assert facts["settled"]


def test_the_table_of_shapes_is_bounded_and_admits_a_shape_that_recurs():
    table, recordings = ShapeTable(), 0
    for signature in [*range(5000), *[size for size in range(200) for _ in range(20)]]:
        if table.find(signature) is None and table.should_record(signature):
            table.store(signature, "entry")
            recordings += 1
    assert len(table.entries) == MOST_SHAPES
    assert 199 in table.entries
    assert recordings <= 210

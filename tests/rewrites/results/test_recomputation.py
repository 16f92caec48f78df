"""Under a tight `memory_limit`, activations are made again, and results and draws stay eager's."""

import random

import pytest
import torch
from random_programs import SHAPE, RandomProgram, RandomTrainer
from steps import CompiledTwins
from torch import nn
from twins import Twins

import opweave
from opweave.rewrites.recomputation import Recomputation, ordinary_peak_bytes
from opweave.runtime.cpu.variants import TrustedVariants


@pytest.fixture
def dropping_all(monkeypatch):
    """Returns how many instructions each program has gained."""
    gained = []

    def fitted(variants, program):
        changed = (
            Recomputation(program).keeping(0.0, cap=1.0)
            if not gained or program.instructions[0].origin < 0
            else program
        )
        gained.append(len(changed.instructions) - len(program.instructions))
        return changed, None

    monkeypatch.setattr(TrustedVariants, "_fitted", fitted)
    return gained


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_all_recomputed(seed, dropping_all):
    twins = Twins(RandomProgram(random.Random(seed)).double(), lambda model, x: model(x))
    twins.train(8, lambda: [torch.randn(SHAPE, dtype=torch.float64)])
    assert twins.scheduled_fraction == 1
    assert dropping_all[0] > 0


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("seed", range(4))
def test_several_backward_passes_with_all_recomputed(seed, dropping_all):
    assert (
        CompiledTwins(RandomTrainer(random.Random(seed)), memory_limit="1GiB").train(8).facts["scheduled_fraction"] == 1
    )
    assert max(dropping_all) > 0


def transformer():
    blocks = [nn.TransformerEncoderLayer(16, 2, 64, dropout=0.1, batch_first=True) for _ in range(6)]
    return nn.Sequential(*blocks), (8, 32, 16)


def convolutional():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(12)]
    return nn.Sequential(*blocks), (8, 8, 16, 16)


def saved_bytes(model, x):
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(saved.values())


@pytest.mark.parametrize("network", [transformer, convolutional])
def test_half_of_the_activations_are_enough_from_the_first_call(network):
    model, shape = network()
    model, batch = model.double(), lambda: [torch.randn(shape, dtype=torch.float64)]
    limit_bytes = 4 * sum(parameter.nbytes for parameter in model.parameters()) + saved_bytes(model, *batch()) // 2
    optimizer = lambda model: torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3)  # noqa: E731
    twins = Twins(
        model, lambda model, x: (model(x) - x).square().mean(), optimizer, memory_limit=limit_bytes, strict=False
    )
    assert twins.train(1, batch).scheduled_fraction > 0.5  # A real recording would have run eagerly.
    twins.train(45, batch)
    runner = twins.step._function.ladder.graphs[-1].runner
    assert twins.step.settled
    assert twins.report().to_dict()["speedup"] is None  # Eager was never raced.
    assert all(graph.ordinary_peak_bytes <= limit_bytes for graph in runner.request.graphs)
    assert ordinary_peak_bytes(runner.variants.programs[0]) == runner.request.graphs[0].ordinary_peak_bytes


def test_a_limit_that_nothing_meets_says_what_would():
    model, shape = transformer()
    step = opweave.TrainStep(
        model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).mean(), memory_limit=1000, strict=True
    )
    with pytest.raises(opweave.OpweaveError, match=r"recomputing activations would take \d"):
        step(torch.randn(shape))

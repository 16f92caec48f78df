"""What a loader's thread draws is neither repeated nor lost, and does not disturb the step's own draws."""

import contextlib
import random
import threading

import pytest
import torch
from stories import may_fall_back
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import Lambda, PlainLoop, Twins, adam, classify, small_batch, small_network

import opweave


def draw(generator=None):
    return torch.randint(2**62, (), generator=generator).item()


@contextlib.contextmanager
def drawing_beside(function=draw):
    drawn, stop = [], threading.Event()

    def prefetch():
        while not stop.wait(0.0001):
            drawn.append(function())

    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


def step_through(route, model, loss_fn=classify, **options):
    if route == "step":
        return opweave.TrainStep(model, adam(model), loss_fn, strict=True, **options)
    if route == "backend":
        return PlainLoop(model, adam(model), torch.compile(loss_fn, backend="opweave"))
    optimizer = adam(model)

    def train(*batch):
        optimizer.zero_grad()
        loss_fn(model, *batch).backward()
        optimizer.step()

    return opweave.compile(train, strict=True, **options)


@pytest.mark.parametrize("route", ["step", "function", "backend"])
def test_another_thread_gets_the_generators_whole_stream(route):
    step, batch = step_through(route, small_network().float().eval()), (torch.randn(5, 6), torch.randint(3, (5,)))
    torch.manual_seed(1), random.seed(1)
    with drawing_beside(lambda: (draw(), random.random())) as drawn:
        for _ in range(6):
            step(*batch)
    torchs, pythons = torch.Generator().manual_seed(1), random.Random(1)
    assert len(drawn) > 10
    assert drawn == [(draw(torchs), pythons.random()) for _ in drawn]


@may_fall_back
def test_pythons_draws_stay_eagers_while_another_thread_is_alive():
    twins = Twins(small_network(), lambda m, x, y: classify(m, x, y) * random.uniform(1, 2), route="backend")
    with drawing_beside(lambda: None):
        twins.train(4)
    assert random.setstate.__self__ is random.random.__self__


def test_a_seed_that_the_step_sets_takes_effect_only_in_its_turn():
    @torch.compiler.allow_in_graph
    def reseeding(x):
        torch.manual_seed(3)
        return x + 1

    twins = Twins(small_network(), lambda m, x, y: reseeding(classify(m, x, y)), strict=False)
    with pytest.warns(opweave.OpweaveWarning):
        twins.train(3)


def masked_layers(model, x):
    """Its result is the gradient of `scale`, provided that both passes use the same masks."""
    total = 0
    for _ in range(8):
        total = total + (F.dropout(x * model.scale) * model.scale.detach().exp()).sum()
    return total


def test_recomputation_repeats_its_own_masks_and_nobody_elses_draws():
    model, x = Lambda(masked_layers, scale=nn.Parameter(torch.ones(()))), torch.rand(256, 256, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    step = opweave.TrainStep(model, optimizer, lambda m, x: m(x), memory_limit=7 * x.nbytes, strict=True)
    with drawing_beside() as drawn:
        for _ in range(40):
            torch.testing.assert_close(step(x), model.scale.grad)
    assert len(set(drawn)) == len(drawn) > 10


@may_fall_back
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_rerun_of_the_forward_pass_repeats_its_own_masks(is_checkpointed):
    model, x = Lambda(masked_layers, scale=nn.Parameter(torch.ones(()))), torch.rand(256, 256, dtype=torch.float64)
    called = (lambda x: checkpoint(model, x, use_reentrant=False)) if is_checkpointed else model
    compiled = torch.compile(called, backend="opweave")
    # PyTorch's own checkpoint rewinds the generator, so beside it the thread draws nothing.
    with drawing_beside((lambda: object()) if is_checkpointed else draw) as drawn:
        for _ in range(2):
            compiled(x).backward()
        totals = [compiled(x) for _ in range(10)]
        for total in totals:
            torch.testing.assert_close(torch.autograd.grad(total, model.scale, create_graph=True)[0], total)
    assert len(set(drawn)) == len(drawn) > 10


def test_a_dry_run_of_a_checkpoint_leaves_the_generator_alone():
    model = small_network()
    twins = Twins(
        model, lambda m, x, y: classify(lambda x: checkpoint(m, x, use_reentrant=False), x, y), memory_limit="1GiB"
    )
    twins.train(4, small_batch)

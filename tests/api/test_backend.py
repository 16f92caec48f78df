"""`backend="opweave"` in loops that TrainStep does not cover."""

import copy
import subprocess
import sys

import pytest
import torch
from backend_loops import Network, fraction, noise
from programs import finish, start
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from twins import FLOAT64, Lambda, adam, small_network

import opweave

may_fall_back = pytest.mark.filterwarnings("ignore::opweave.OpweaveWarning")


def assert_same_training(model, loop, steps=6):
    """`loop(model)` is one iteration, up to the gradients. Returns the compiled model."""
    outcomes = []
    for twin in (copy.deepcopy(model), model):
        if twin is model:
            for part in model if isinstance(model, nn.ModuleList) else [model]:
                part.compile(backend="opweave")
        torch.manual_seed(1)
        optimizer, results = adam(twin), []
        for _ in range(steps):
            optimizer.zero_grad()
            results.append(loop(twin))
            optimizer.step()
        outcomes.append([results, twin.state_dict(), [p.grad for p in twin.parameters()], torch.get_rng_state()])
    torch.testing.assert_close(outcomes[1], outcomes[0], **FLOAT64)
    return model


def test_it_settles_and_reports(tmp_path):
    model = assert_same_training(Network(), lambda model: model(noise()).sum().backward(), steps=42)
    facts = opweave.report(model).to_dict()
    assert facts["settled"] and facts["speedup"] >= 1
    opweave.report(model).save_profile(tmp_path / "profile.json")
    assert "heads.0" in (tmp_path / "profile.json").read_text()
    assert "Nothing has run" in str(opweave.report(Network()))


def test_a_container_from_torch_needs_the_wrapping_form():
    wrapped, in_place = torch.compile(small_network(), backend="opweave"), small_network()
    in_place.compile(backend="opweave")
    for model in [wrapped, in_place] * 3:
        model(noise()).sum().backward()
    assert fraction(wrapped) == 1
    traced = []  # Whether torch skips its own classes depends on the release.
    probe = small_network()
    probe.compile(backend=lambda graph, _: traced.append(graph) or graph.forward)
    probe(noise())
    assert fraction(in_place) == 1 if traced else "use torch.compile(model" in str(opweave.report(in_place))


def test_a_gan_with_two_forwards_before_one_backward():
    def loop(models):
        generator, critic = models
        fake = generator(noise())
        (critic(noise()).log().mean() + (1 - critic(fake.detach())).log().mean()).backward()
        critic(fake).log().mean().backward()

    assert fraction(assert_same_training(nn.ModuleList([Network(), Network()]), loop, steps=5)[1]) == 1


def test_several_losses_with_retain_graph():
    def loop(model):
        output = model(noise())
        output.sum().backward(retain_graph=True)
        output[:, 0].square().mean().backward()

    assert fraction(assert_same_training(Network(), loop)) == 1


@may_fall_back
@pytest.mark.parametrize("heads_by_step", [[(0, 1)] * 6, [(0,)] * 3 + [(1,)] * 3])
def test_backward_passes_from_different_outputs(heads_by_step):
    steps = iter(heads_by_step * 2)

    def loop(model):
        outputs = model(noise())
        for head in next(steps):
            outputs[head].sum().backward(retain_graph=True)

    assert_same_training(Network(heads=2), loop)


def test_an_unused_output_leaves_its_parameters_without_gradients():
    model = assert_same_training(Network(heads=2), lambda model: model(noise())[0].sum().backward())
    assert model.heads[1].weight.grad is None
    assert fraction(model) == 1


@may_fall_back
@pytest.mark.parametrize("first_penalty", [0, 3])
def test_a_gradient_penalty(first_penalty):
    steps = iter(list(range(6)) * 2)

    def loop(model):
        x = noise().requires_grad_()
        loss = model(x).sum()
        if next(steps) >= first_penalty:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()

    assert_same_training(Network(), loop)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_between_steps(mode):
    def loop(model):
        model.train()(noise()).sum().backward()
        with mode():
            return model.eval()(noise()).detach().clone()

    assert_same_training(Network(), loop, steps=12)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_compiled_model(reentrant):
    assert_same_training(
        Network(), lambda model: checkpoint(model, noise().requires_grad_(), use_reentrant=reentrant).sum().backward()
    )


@pytest.mark.parametrize("victim", ["output", "input", "weight"])
def test_changing_a_saved_tensor_raises_as_in_eager(victim):
    model = torch.compile(Network(), backend="opweave")
    for _ in range(3):
        model(noise()).sum().backward()
    output = model(x := noise())
    with torch.no_grad():
        {"output": output, "input": x, "weight": model.heads[0].weight}[victim].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_second_backward_raises_as_in_eager():
    model = torch.compile(Network(), backend="opweave")
    for _ in range(3):
        (loss := model(noise()).sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_an_output_can_be_changed_in_place():
    model = Lambda(lambda m, x: m.layer(x), layer=nn.Linear(6, 6))
    assert (
        fraction(assert_same_training(model, lambda model: F.relu(model(noise()), inplace=True).sum().backward())) == 1
    )


def test_the_entry_point_needs_no_import():
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='opweave')(torch.ones(())))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "tensor(2.)\n"


def test_ddp_around_it(tmp_path):
    (tmp_path / "rank.py").write_text(
        """
import copy, sys, torch, torch.distributed as dist, opweave
from backend_loops import Network, noise, fraction
from twins import adam
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
original, states = Network(), []
original.body.extend(torch.nn.Linear(*sizes).double() for sizes in [(6, 500), (500, 500), (500, 6)])  # Two buckets.
for way in ("eager", "inside", "outside"):
    model = copy.deepcopy(original)
    if way == "inside":
        model.compile(backend="opweave")
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    wrapped = torch.compile(wrapped, backend="opweave") if way == "outside" else wrapped
    optimizer = adam(model)
    torch.manual_seed(rank)
    for _ in range(8):
        optimizer.zero_grad()
        wrapped(noise()).square().mean().backward()
        optimizer.step()
    states.append(model.state_dict())
    torch.testing.assert_close(states[-1], states[0])
    assert way == "eager" or fraction(model) == 1, opweave.report(model)
    torch.compiler.reset()
dist.destroy_process_group()
"""
    )
    launch = "import runpy, sys; sys.argv = ['', '{}', {!r}]; runpy.run_path({!r})"
    codes = [launch.format(rank, str(tmp_path / "store"), str(tmp_path / "rank.py")) for rank in range(2)]
    for process in [start(code, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1") for code in codes]:
        finish(process)

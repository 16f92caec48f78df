"""TrainStep's keywords and members, and the processes it lives in."""

import gc
import itertools
import weakref

import pytest
import torch
from programs import run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from twins import Lambda, PlainLoop, Twins, adam, classify, small_batch, small_network

import opweave


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("max_norm", [0.05, float("inf")])
def test_clipping_and_accumulation(max_norm, accumulate):
    twins = Twins(small_network(), clip_grad_norm=max_norm, accumulate=accumulate)
    for call in range(1, 46):
        twins.train(1)
        assert twins.step.updated == (call % accumulate == 0)
        torch.testing.assert_close(twins.step.grad_norm, twins.reference.grad_norm)
    assert twins.step.settled
    assert twins.scheduled_fraction == 1


def test_flush_updates_with_the_mean_so_far():
    twins = Twins(small_network(), classify, lambda model: torch.optim.SGD(model.parameters(), 0.1), accumulate=5)
    twins.reference.accumulate = 2
    for _ in range(2):
        twins(*small_batch()), twins(*small_batch())
        twins.step.flush()
        assert twins.step.updated
        twins.assert_alike()
    twins.step.flush()
    assert not twins.step.updated
    twins.assert_alike()


def test_a_gradient_scaler_skips_overflowing_steps():
    scalers = [torch.amp.GradScaler("cpu", growth_interval=3) for _ in range(2)]
    twins = Twins(
        small_network().float(), clip_grad_norm=0.5, grad_scaler=scalers[1], tolerance={"rtol": 1e-4, "atol": 1e-6}
    )

    def reference(x, y):
        model, optimizer = twins.models[0], twins.optimizers[0]
        optimizer.zero_grad()
        scalers[0].scale(loss := classify(model, x, y)).backward()
        scalers[0].unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scalers[0].step(optimizer)
        scalers[0].update()
        return loss

    twins.reference, twins.tolerance["equal_nan"] = reference, True
    for call in range(10):
        twins(torch.randn(5, 6) * (float("inf") if call == 4 else 1), small_batch()[1])
        assert twins.step.updated == (call != 4)
    twins.assert_alike()
    assert scalers[0].get_scale() == scalers[1].get_scale()


def test_keyword_arguments_a_compiled_model_and_a_with_block():
    model = small_network()
    with opweave.TrainStep(torch.compile(model), adam(model), classify, strict=True) as step:
        for x, y in [small_batch()] * 3:
            step(x, y=y)
        step.synchronize()
    assert step.report().to_dict()["scheduled_fraction"] == 1


def test_a_model_compiled_in_place_is_unwrapped_too():
    def refuse(*_):
        raise AssertionError("the other backend ran")

    twins = Twins(Lambda(lambda m, x: m.body(x), body=small_network()))
    twins.models[1].compile(backend=refuse)
    assert twins.train(42).scheduled_fraction == 1


def test_wrappers_and_shared_parameters_are_refused():
    model = small_network()
    with pytest.raises(opweave.OpweaveError, match="DataParallel"):
        opweave.TrainStep(nn.DataParallel(model), adam(model), classify)
    with pytest.raises(opweave.OpweaveError, match="share a parameter"):
        opweave.TrainStep(model, [adam(model), adam(model)], classify)


@pytest.mark.parametrize("route", ["step", "backend"])
@pytest.mark.parametrize("name", ["resnet50", "gpt2"])
def test_deterministic_runs_agree_bit_for_bit_whatever_the_timings(name, route, monkeypatch, small_workload):
    def train():
        torch.manual_seed(0)
        workload = small_workload(name)
        model, optimizer = workload.model, adam(workload.model)
        if route == "step":
            step = opweave.TrainStep(model, optimizer, workload.loss_fn, strict=True)
        else:
            step = PlainLoop(model, optimizer, torch.compile(workload.loss_fn, backend="opweave"))
        for _ in range(12):
            step(*workload.make_batch())
        facts = (step.report() if route == "step" else opweave.report(model)).to_dict()
        assert facts["scheduled_fraction"] > 0.7  # The optimizer's own step() makes the update.
        return model.state_dict()

    def no_timing(*_):
        raise AssertionError("a timing was used")

    monkeypatch.setattr("opweave.search.tuner.search", no_timing)
    monkeypatch.setattr("opweave.search.tuner.Watch", no_timing)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(train(), train(), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_loader_workers_fork_beside_two_steps():
    pairs = [Twins(small_network(), threads=4), Twins(small_network())]
    loader = DataLoader(TensorDataset(*small_batch(23)), 5, num_workers=2, multiprocessing_context="fork", timeout=60)
    for _ in range(4):
        for batch, twins in itertools.product(loader, pairs):
            twins(*batch)
    for twins in pairs:
        twins.assert_alike()


def test_a_notebook_redefines_the_model_many_times_and_keeps_none_alive():
    source = "class Net(nn.Linear):\n def forward(self, x): return super().forward(x) * {}"
    for factor in range(30):
        exec(source.format(factor), namespace := {"nn": nn, "__name__": "__main__"})
        twins = Twins(namespace["Net"](6, 3).double()).train(3)
        assert twins.scheduled_fraction == 1
    weight = weakref.ref(twins.models[1].weight)
    del twins
    gc.collect(), gc.collect()
    assert weight() is None


@pytest.mark.parametrize("route", ["step", "backend"])
def test_a_torch_whose_private_api_moved_trains_eagerly(route):
    output, errors = run(f"""
        import torch._dynamo.exc
        del torch._dynamo.exc.TorchRuntimeError
        print(Twins(small_network(), route={route!r}, strict=False).train(3).scheduled_fraction)
    """)
    assert output == "0.0\n"
    assert errors.count("OpweaveWarning: ") == 1
    assert "no longer has torch._dynamo.exc.TorchRuntimeError" in errors


def test_a_torch_that_is_newer_than_any_tested_trains_eagerly():
    output, errors = run("""
        torch.__version__ = type(torch.__version__)("2.17.0a0+git1")
        print(Twins(small_network(), strict=False).train(3).scheduled_fraction)
    """)
    assert output == "0.0\n" and errors.count("is newer than any release") == 1

"""What only a real GPU can show: `make test-gpu`."""

import copy

import pytest
import torch
from twins import FLOAT64, PlainLoop, classify, small_batch, small_network

import opweave

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device, and torch built for it")


def on_gpu(batch, dtype=torch.float64):
    return [part.to("cuda", dtype if part.is_floating_point() else None) for part in batch]


def train_both(model, loss_fn, make_batch, schedule, **options):
    models = [copy.deepcopy(model).to("cuda", torch.float64) for _ in range(2)]
    optimizers = [torch.optim.AdamW(own.parameters(), eps=1e-4) for own in models]
    cycling = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 50) for optimizer in optimizers]
    step = opweave.TrainStep(
        models[1], optimizers[1], loss_fn, schedule=schedule, strict=True, memory_limit="8GiB", **options
    )
    steps = [PlainLoop(models[0], optimizers[0], loss_fn, **options), step]
    for call in range(24):
        batch, results = on_gpu(make_batch()), []
        for own, scheduler in zip(steps, cycling, strict=True):
            torch.cuda.manual_seed(call)
            results.append((own(*batch), torch.cuda.get_rng_state()))
            if (call + 1) % options.get("accumulate", 1) == 0:
                scheduler.step()
        torch.testing.assert_close(*results, **FLOAT64)
    states = (
        [own.state_dict(), optimizer.state_dict()["state"]] for own, optimizer in zip(models, optimizers, strict=True)
    )
    torch.testing.assert_close(*states, **FLOAT64)
    assert step.settled
    return step.report().to_dict()["gpu"]


@pytest.mark.parametrize("schedule", ["serial", "multi-stream", "auto"])
@pytest.mark.parametrize("name", ["ncf", "lstm", "inception", "mobilenet", "resnet50", "densenet"])
def test_a_graph_gives_eagers_results_and_draws(name, schedule, small_workload):
    workload = small_workload(name)
    facts = train_both(workload.model, workload.loss_fn, workload.make_batch, schedule)
    assert facts["cuda_graph"], facts
    assert schedule == "auto" or (facts["ops_on_second_stream"] > 0) == (schedule == "multi-stream")


@pytest.mark.parametrize("options", [{"clip_grad_norm": 0.1}, {"accumulate": 3}])
def test_clipping_and_accumulation(options):
    assert train_both(small_network(), classify, small_batch, "multi-stream", **options)["cuda_graph"]


def test_autocast_with_a_scaler():
    models = [small_network().to("cuda", torch.float32) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers, scalers = (
        [torch.optim.SGD(own.parameters(), 0.1) for own in models],
        [torch.amp.GradScaler() for _ in models],
    )
    step = opweave.TrainStep(models[1], optimizers[1], classify, grad_scaler=scalers[1], strict=True)
    for call in range(24):
        batch = on_gpu(small_batch(), torch.float32)
        with torch.autocast("cuda"):
            torch.cuda.manual_seed(call)
            step(*batch)
            torch.cuda.manual_seed(call)
            loss = classify(models[0], *batch)
        optimizers[0].zero_grad()
        scalers[0].scale(loss).backward()
        scalers[0].step(optimizers[0])
        scalers[0].update()
    assert scalers[0].get_scale() == scalers[1].get_scale()
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=1e-2, atol=1e-3)

"""Trains a model twice on a GPU, in plain PyTorch and through opweave, and compares everything."""

import copy

import torch
from twins import FLOAT64, PlainLoop

import opweave


def on_gpu(batch, dtype=torch.float64):
    return [part.to("cuda", dtype if part.is_floating_point() else None) for part in batch]


def train_both(model, loss_fn, make_batch, schedule, calls=24, **options):
    models = [copy.deepcopy(model).to("cuda", torch.float64) for _ in range(2)]
    optimizers = [torch.optim.AdamW(own.parameters(), eps=1e-4) for own in models]
    cycling = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 50) for optimizer in optimizers]
    step = opweave.TrainStep(
        models[1], optimizers[1], loss_fn, schedule=schedule, strict=True, memory_limit="8GiB", **options
    )
    steps = [PlainLoop(models[0], optimizers[0], loss_fn, **options), step]
    for call in range(calls):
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

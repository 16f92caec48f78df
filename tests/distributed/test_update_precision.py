"""Updates on several ranks, when the training loop is inside an autocast region."""

import torch
from job import succeed
from twins import classify, small_batch, small_network

import opweave


def autocast_during_updates(rank):
    inside = []

    class Noting(torch.optim.RMSprop):
        def step(self):
            inside.append(torch.is_autocast_enabled("cuda"))
            return super().step()

    model, parallel = small_network(), opweave.DataParallel(shard_optimizer=True)
    with opweave.TrainStep(model, Noting(model.parameters()), classify, parallel=parallel) as step:
        torch.set_autocast_enabled("cuda", True)  # Without a GPU, `torch.autocast` would turn itself off.
        inside.clear()
        for _ in range(3):
            step(*small_batch())
    return set(inside)


def test_a_sharded_update_runs_outside_cudas_autocast():
    assert succeed(2, autocast_during_updates) == [{False}, {False}]

"""Ranks that torchrun has started again after a failure."""

import os
import time

import pytest
import torch.distributed as dist
from job import succeed
from scripts import adam, layers, mean_square

import opweave
from opweave import DataParallel, OpweaveError


def failing_twice(rank):
    """With one store and the same names for its groups, as after a restart by torchrun."""
    store, said = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0), []
    for culprit, cause in enumerate(("the first cause", "the second cause")):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = layers()
        step = opweave.TrainStep(model, adam(model), mean_square, parallel=DataParallel(), timeout_s=60)
        with pytest.raises((OpweaveError, ValueError)) as caught, step:
            if rank == culprit:
                raise ValueError(cause)
            step.synchronize()
        said.append(str(caught.value))
        dist.destroy_process_group()
        forget_addresses(store, culprit)
    return said


def forget_addresses(store, attempt):
    """Gloo's own keys would make the next connections race with those of the ended ones."""
    store.add(f"ended {attempt}", 1)
    if int(os.environ["RANK"]) == 0:
        while store.add(f"ended {attempt}", 0) < 2:
            time.sleep(0.01)
        for key in store.list_keys():
            if not key.endswith(("verdict", "told")) and "waiting" not in key and "ended" not in key:
                store.delete_key(key)
        store.set(f"ended {attempt}, and tidied", "")
    store.wait([f"ended {attempt}, and tidied"])


def test_a_failure_after_a_restart_has_its_own_cause():
    first, second = succeed(2, failing_twice)
    assert "rank 0 raised ValueError: the first cause" in second[0]
    assert "rank 1 raised ValueError: the second cause" in first[1]

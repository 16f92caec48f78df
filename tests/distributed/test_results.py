"""Every strategy and schedule against plain PyTorch, in float64."""

import io
import os

import pytest
import torch
from job import succeed
from networks import NETWORKS, Reference, Training, classify
from twins import FLOAT64

import opweave
from opweave import DataParallel, ModelParallel, Pipeline

CALLS, SAVED_AFTER = 30, 24
FULL = {"clip_grad_norm": 0.5, "accumulate": 2}
FAMILIES = {
    "data": [
        *((DataParallel(schedule), FULL) for schedule in ("auto", "in-order", "reverse-first-k")),
        (DataParallel("auto", defer_updates=True), {}),
        (DataParallel("reverse-first-k", defer_updates=True), {"accumulate": 2}),
    ],
    "sharded": [
        (DataParallel(shard_optimizer=True), FULL),
        (DataParallel(shard_optimizer=True, defer_updates=True), {"accumulate": 2}),
    ],
    "pipeline": [(Pipeline(3, schedule), FULL) for schedule in ("auto", "gpipe", "1f1b", "fast-forward", "modulo")],
    "model": [(ModelParallel(), FULL), (ModelParallel("hash", "fifo"), FULL)],
}


def train_like_the_reference(rank, network, strategy, options):
    torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")
    replicated = isinstance(strategy, DataParallel)
    microbatches = None if replicated else getattr(strategy, "microbatches", 1)
    torch.manual_seed(rank if replicated else 0)  # Replicas must start from rank 0's weights.
    ours = Training(NETWORKS[network]().double())
    reference = Reference(ours.model, microbatches, **options)
    generator, checkpoint, batches = torch.Generator().manual_seed(rank * replicated), io.BytesIO(), []
    with opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=strategy, strict=True, **options) as step:
        for call in range(1, CALLS + 1):
            # Under data parallelism, ranks differ in their batches' sizes and in the layers they use.
            ours.model.uses_extra = reference.model.uses_extra = rank == 1 if replicated else 8 < call <= 13
            batches.append(ours.model.batch(4 + rank if replicated else 7, generator))
            torch.testing.assert_close(step(*batches[-1]), reference(*batches[-1]), **FLOAT64)
            torch.testing.assert_close(step.grad_norm, reference.grad_norm, **FLOAT64)
            if step.updated:
                ours.scheduler.step()
            if call == SAVED_AFTER:
                (replicated and not strategy.shard_optimizer) or step.synchronize()
                rank or torch.save(ours.state(), checkpoint)
        facts = step.report().to_dict()
    ours.assert_equals(reference)
    assert facts["scheduled_fraction"] > 0.5
    saved = [checkpoint.getvalue()]
    torch.distributed.broadcast_object_list(saved)
    resumed = Reference(NETWORKS[network]().double(), microbatches, **options).load(torch.load(io.BytesIO(saved[0])))
    resumed.model.uses_extra = ours.model.uses_extra
    for batch in batches[SAVED_AFTER:]:
        resumed(*batch)
    resumed.assert_equals(ours)
    return facts["parallel"]


def train_family(rank, network, family):
    os.environ["OPWEAVE_SHARED_MEMORY"] = "0" if network == "tied" else "1"
    return [train_like_the_reference(rank, network, *case) for case in FAMILIES[family]]


# Each family meets each size and each network once.
CASES = [
    (2 + (turn + number) % 3, network, family)
    for turn, family in enumerate(FAMILIES)
    for number, network in enumerate(NETWORKS)
]


@pytest.mark.parametrize(("size", "network", "family"), CASES)
def test_training_and_a_checkpoint_equal_plain_pytorch(size, network, family):
    first, *others = succeed(size, train_family, network, family)
    for other in others:
        assert [facts | {"rank": 0} for facts in other] == first
    if family in ("data", "sharded"):
        assert all(facts["shares_memory"] == (network != "tied") for facts in first)
    if family == "pipeline":
        assert all(set(facts["stage_ranks"]) == set(range(size)) for facts in first)
    if family == "model":
        assert all(first[1]["ops_by_rank"])

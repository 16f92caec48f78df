"""Sharded optimizers, shared memory, and what a rank reports."""

import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from job import succeed
from networks import Convolutional, PartlyUsed, Reference, Training, classify
from twins import FLOAT64

import opweave
from opweave import DataParallel, OpweaveError, Pipeline
from opweave.search import samples

OPTIMIZERS = {
    "kernel": lambda model: torch.optim.Adam(model.parameters(), 1e-2),
    "element-wise": lambda model: torch.optim.NAdam(model.parameters(), 1e-2),
    "whole tensors": lambda model: torch.optim.Adafactor(model.parameters(), 1e-2),
}


def sharded_like_ddp(rank, name):
    torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")
    ours = Training(PartlyUsed().double())
    reference = Reference(ours.model)
    for training in (ours, reference):
        training.optimizer = OPTIMIZERS[name](training.model)
    reference.scheduler = torch.optim.lr_scheduler.ConstantLR(reference.optimizer, 1.0)
    ours.scheduler = torch.optim.lr_scheduler.ConstantLR(ours.optimizer, 1.0)
    generator, parallel = torch.Generator().manual_seed(rank), DataParallel(shard_optimizer=True)
    with opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=parallel, strict=True) as step:
        for call in range(9):
            if call == 6:
                for training in (ours, reference):
                    training.model.layers[1].requires_grad_(False)
                reference.wrapped = torch.nn.parallel.DistributedDataParallel(
                    reference.model, find_unused_parameters=True
                )
            batch = ours.model.batch(4, generator)
            step(*batch), reference(*batch)
            torch.testing.assert_close(ours.model.state_dict(), reference.model.state_dict(), **FLOAT64)
            with pytest.raises(OpweaveError, match=r"call synchronize\(\)"):
                ours.optimizer.state_dict()
            if call == 3:
                held = sum(map(torch.numel, step._ranks._share.tensors.values()))
                step.synchronize()
                gradients = ([item.grad for item in own.model.parameters()] for own in (ours, reference))
                torch.testing.assert_close(*gradients, **FLOAT64)
                for training in (ours, reference):
                    training.optimizer.load_state_dict(training.optimizer.state_dict())
    ours.assert_equals(reference)
    return held / sum(parameter.numel() for parameter in ours.model.parameters())


def with_each_optimizer(rank):
    return [sharded_like_ddp(rank, name) for name in OPTIMIZERS]


def test_any_optimizer_is_sharded_and_is_whole_after_synchronize():
    for shares in succeed(3, with_each_optimizer):
        assert all(0.2 < share < 0.45 for share in shares)


def boards_of(rank, can_share):
    if rank == 1 and not can_share:
        os.memfd_create = lambda _: os.open("/no such file", os.O_RDONLY)
    ours, before = Training(PartlyUsed().double()), set(os.listdir("/dev/shm"))
    with opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=DataParallel(), strict=True) as step:
        for _ in range(3):
            step(*ours.model.batch(4, None))
        files = [file for file in Path("/proc/self/fd").iterdir() if "memfd:opweave" in os.path.realpath(file)]
        modes = {stat.S_IMODE(file.stat().st_mode) for file in files}
        assert all(name.startswith("sem.") for name in set(os.listdir("/dev/shm")) - before)  # Those are Python's.
        return step.report().to_dict()["parallel"]["shares_memory"], modes


def test_shared_memory_has_no_name_and_is_its_users_alone():
    assert succeed(2, boards_of, True) == [(True, {0o600})] * 2


def test_if_one_rank_cannot_share_memory_none_does():
    assert [shares for shares, _ in succeed(2, boards_of, False)] == [False, False]


def fused_pipeline(rank):
    model, generator = Convolutional(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    reference = Reference(model, microbatches=2)
    reference.optimizer = torch.optim.SGD(reference.model.parameters(), 0.1)
    reference.scheduler = torch.optim.lr_scheduler.ConstantLR(reference.optimizer, 1.0)
    costs = samples.Samples.costs  # The rewritten program must win, whatever the noise.
    samples.Samples.costs = lambda own: costs(own) if own.variant else slowed(costs(own))
    with opweave.TrainStep(model, optimizer, classify, parallel=Pipeline(2), strict=True) as step:
        for _ in range(8):
            images, labels = model.batch(6, generator)
            step(images.float(), labels), reference(images.float(), labels)
        report = step.report()
    torch.testing.assert_close(model.state_dict(), reference.model.state_dict(), rtol=1e-3, atol=1e-4)
    return report.to_dict(), str(report)


def slowed(costs):
    return replace(
        costs, curves=tuple({threads: 1 + seconds for threads, seconds in curve.items()} for curve in costs.curves)
    )


def test_stages_keep_their_fusions_and_the_report_leads_with_what_was_measured():
    for facts, text in succeed(2, fused_pipeline):
        assert {"fused batch norm", "generated loops"} <= set(facts["rewrites"])
        assert facts["self_check"]["mismatches"] == []
        assert facts["simulated_peak_bytes"] < facts["peak_resident_bytes"]
        assert text.startswith("Pipeline (auto), rank") and "a call takes" in text.splitlines()[0]
        assert "executor time" not in text

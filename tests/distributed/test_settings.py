"""Settings of unusual types, process groups of unusual kinds, and what must hold on every rank."""

import copy
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from job import run_ranks, succeed
from networks import PartlyUsed, classify
from torch import nn
from twins import FLOAT64, PlainLoop

import opweave
from opweave import DataParallel, ModelParallel, ParameterServer, Pipeline


def serving_with(rank, changes):
    model = PartlyUsed().double()
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = (torch.optim.Adam(own.parameters(), 0.1) for own in (model, twin))
    optimizer.param_groups[0]["lock"] = threading.Lock()  # It cannot be sent, but it never changes.
    reference = PlainLoop(twin, twins_optimizer, classify)
    with opweave.TrainStep(model, optimizer, classify, parallel=ParameterServer()) as step:
        if step.is_server:
            return step.serve()
        for change in changes:
            for own in (optimizer, twins_optimizer):
                own.param_groups[0].update(change or {"lock": threading.Lock()})
            batch = model.batch(4, None)
            step(*batch), reference(*batch)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-7)


def test_a_parameter_server_follows_settings_of_any_type():
    changes = [{"lr": np.float32(0.0)}, {"lr": np.array(0.05)}, {"betas": [0.5, 0.6]}, {"maximize": np.bool_(True)}]
    succeed(2, serving_with, [{"lr": 0.1}, *changes, {"lr": torch.tensor(0.25)}, {"lr": 0.1}])


def test_a_setting_that_cannot_be_sent_is_named():
    assert "setting 'lock' has changed to a lock" in run_ranks(2, serving_with, [{"lr": 0.1}, None])[1].error


def with_a_group_for_gpus_only(rank):
    dist.init_process_group("cuda:gloo")
    model = PartlyUsed().double()
    with opweave.TrainStep(model, torch.optim.SGD(model.parameters()), classify, parallel=DataParallel()) as step:
        step(*model.batch(4, torch.Generator().manual_seed(rank)))
    dist.destroy_process_group()
    return model.layers[1].weight.sum().item()


def test_a_default_group_that_serves_no_cpu():
    first, second = succeed(2, with_a_group_for_gpus_only)
    assert first == second


@torch.library.custom_op("opweave_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: gradient * torch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def cubes(model, x):
    for layer in model:
        x = cube(layer(x).tanh())
    return torch.distributions.Normal(x, 1.0).log_prob(torch.ones_like(x)).mean()


def with_custom_operators(rank, strategy):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4))).double()
    twin = copy.deepcopy(model)
    reference = PlainLoop(twin, torch.optim.SGD(twin.parameters(), 0.5), cubes)
    with opweave.TrainStep(
        model, torch.optim.SGD(model.parameters(), 0.5), cubes, parallel=strategy, strict=True
    ) as step:
        for _ in range(45 if isinstance(strategy, DataParallel) else 4):
            x = torch.randn(4, 5, dtype=torch.float64) * 3
            torch.testing.assert_close(step(x), reference(x).detach(), **FLOAT64)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **FLOAT64)


@pytest.mark.parametrize(
    "strategy", [DataParallel(), Pipeline(2), ModelParallel("hash")], ids=lambda item: type(item).__name__
)
def test_custom_operators_and_checks_run_on_every_call(strategy):
    succeed(2, with_custom_operators, strategy)


def with_a_fault_on_one_rank(rank, folder):
    from opweave.runtime.cpu.build import load_executor

    load_executor()
    # The ranks stand for two hosts. With one cache, rank 1 could read rank 0's verdict and test nothing itself.
    os.environ["OPWEAVE_CACHE"] = str(folder / f"host{rank}")
    library = torch.library.Library("opweave", "IMPL")
    if rank == 1:
        library.impl("matmul", lambda left, right: left @ right * 2, "CPU")
    model = PartlyUsed()
    twin = copy.deepcopy(model)
    reference = PlainLoop(twin, torch.optim.SGD(twin.parameters(), 0.1), classify)
    with opweave.TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), classify, parallel=Pipeline(2)) as step:
        for _ in range(3):
            x, y = torch.randn(4, 7), torch.randint(7, (4,))
            step(x, y), reference(x, y)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return [entry["name"] for entry in step.report().to_dict()["self_check"]["mismatches"]]


def test_no_rank_of_a_pipeline_uses_a_kernel_that_one_has_rejected(tmp_path):
    assert succeed(2, with_a_fault_on_one_rank, tmp_path) == [["matmul kernel"]] * 2


def within_a_limit(rank):
    from opweave.runtime.cpu import pieces

    planned, check_plan = [], pieces.check_plan
    pieces.check_plan = lambda graph, *rest: planned.append((graph, rest[-1])) or check_plan(graph, *rest)
    model, limit = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), 1 << 20
    options = {"parallel": DataParallel(defer_updates=True), "memory_limit": limit, "threads": 2, "strict": True}
    with opweave.TrainStep(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).mean(), **options) as step:
        while not step.settled:
            step(torch.randn(256, 64))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert len(planned) > 1
    for graph, own_limit in planned:  # What a piece does not touch of the weights is not its to spend.
        assert limit // 4 < own_limit <= limit - max(weights - graph.resident_bytes, 0)


def test_a_data_parallel_steps_pieces_are_planned_within_its_memory_limit():
    succeed(1, within_a_limit)

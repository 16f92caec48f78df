"""PyTorch's own pipeline runtime loads exported schedules, and gets the gradients of one plain process."""

import os
import subprocess
import sys
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

from opweave.core.schedule import Allocation
from opweave.formats.pipeline_csv import encode_pipeline_csv
from opweave.planners.pipeline.planner import plan_pipeline
from opweave.planners.pipeline.problem import Layer, PipelineProblem

LAYERS, WIDTH, MICROBATCHES, ROWS = 4, 6, 4, 2
CONTIGUOUS = Allocation((0, 2), (0, 1))
V, LOOPED = (Allocation((0, 1, 2, 3), devices) for devices in ((0, 1, 1, 0), (0, 1, 0, 1)))
EXPORTS = {
    "gpipe": ("gpipe", CONTIGUOUS),
    "1f1b": ("1f1b", CONTIGUOUS),
    "fast-forward": ("fast-forward", CONTIGUOUS),
    "looped": ("modulo", LOOPED),
    "looped-b": ("1f1b", LOOPED),
    "v": ("auto", V),
    "there-and-back": ("auto", Allocation((0, 1, 3), (0, 1, 0))),
}
if torch.__version__ < "2.13":  # Over gloo, 2.11 fails to set up two neighbouring stages on one rank.
    del EXPORTS["v"]


@pytest.fixture(autouse=True)
def fresh_start():
    """Replaces the fixture of that name that builds the executor."""


def model_and_batch():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))).double()
    return model, *torch.randn(2, MICROBATCHES * ROWS, WIDTH, dtype=torch.float64)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    gradients = {}
    for name, (_, allocation) in EXPORTS.items():
        model, inputs, targets = model_and_batch()
        devices = allocation.devices
        stages = [
            PipelineStage(model[low:high], stage, len(devices), torch.device("cpu"))
            for stage, (low, high) in enumerate(pairwise((*allocation.first_layers, LAYERS)))
            if devices[stage] == rank
        ]
        schedule = _PipelineScheduleRuntime(stages, MICROBATCHES, loss_fn=nn.functional.mse_loss)
        schedule._load_csv(str(folder / f"{name}.csv"))
        schedule.step(*[inputs] * (devices[0] == rank), target=targets if devices[-1] == rank else None)
        gradients[name] = {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}
    torch.save(gradients, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def test_pytorch_trains_with_exported_schedules(tmp_path):
    problem = PipelineProblem((Layer("", 1, 1, 1),) * LAYERS, 2, MICROBATCHES)
    for name, (schedule, allocation) in EXPORTS.items():
        (tmp_path / f"{name}.csv").write_bytes(encode_pipeline_csv(plan_pipeline(problem, schedule, allocation)))

    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=80) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()

    model, inputs, targets = model_and_batch()
    nn.functional.mse_loss(model(inputs), targets).backward()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name in EXPORTS:
        torch.testing.assert_close(first[name] | second[name], {key: w.grad for key, w in model.named_parameters()})


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))

"""Trains with a schedule from `opweave pipeline`, in PyTorch's own pipeline runtime.

    opweave pipeline profile.json --devices 2 --microbatches 4 --export order.csv --output plan.json
    torchrun --standalone --nproc-per-node 2 exported_schedule.py

Run by plain `python`, it saves that profile.
"""

import json
import os
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime
from torch.nn.functional import mse_loss

import opweave

WIDTH, MICROBATCH, STEPS = 64, 8, 5


def build_model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = {f"block{number}": nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for number in range(6)}
    return nn.Sequential(OrderedDict(blocks))


def save_profile() -> None:
    model = build_model()
    step = opweave.TrainStep(model, torch.optim.Adam(model.parameters()), lambda model, x, y: mse_loss(model(x), y))
    while not step.settled:
        step(*torch.randn(2, MICROBATCH, WIDTH))
    step.save_profile("profile.json")


def train() -> None:
    dist.init_process_group("gloo")  # On GPUs: "nccl", with each stage on its rank's device.
    model, plan, rank = build_model(), json.loads(Path("plan.json").read_text()), dist.get_rank()

    # A stage lists its layers by the names of their modules, such as "block2.0".
    children = [name for name, _ in model.named_children()]
    firsts = [children.index(layers[0].partition(".")[0]) for layers in plan["stages"]]
    owners = plan["stage_devices"]
    stages = [
        PipelineStage(model[low:high], number, len(owners), torch.device("cpu"))
        for number, (low, high) in enumerate(pairwise([*firsts, len(children)]))
        if owners[number] == rank
    ]
    schedule = _PipelineScheduleRuntime(stages, plan["microbatches"], loss_fn=mse_loss)
    schedule._load_csv("order.csv")

    optimizer = torch.optim.Adam(weight for stage in stages for weight in stage.submod.parameters())
    inputs, targets = torch.randn(2, plan["microbatches"] * MICROBATCH, WIDTH)
    for _ in range(STEPS):
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        given = [inputs] if owners[0] == rank else []
        schedule.step(*given, target=targets if owners[-1] == rank else None, losses=losses)
        optimizer.step()
        if losses:
            print(f"loss {torch.stack(losses).mean():.6f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train() if "RANK" in os.environ else save_profile()

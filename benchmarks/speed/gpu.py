"""Race eager, torch.compile's CUDA graphs, `serial` and `auto` on one GPU, for `checkup.py --gpu`."""

import copy
import gc
import random
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch
from torch import nn

import opweave
from benchmarks.workloads.models import (
    DenseLayer,
    Workload,
    bert_base,
    bn_conv,
    conv_bn,
    image_classifier,
    mobilenet,
    pooled_head,
    resnet50,
)

ARMS = ("eager", "compile", "serial", "auto")
_LEAST_WARM_UP, _MOST_WARM_UP, _STEPS = 5, 100, 10
_PIXELS = 224


def densenet121() -> nn.Module:
    channels, layers = 64, [conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for depth in (6, 12, 24, 16):
        layers += [DenseLayer(channels + 32 * layer, 32) for layer in range(depth)]
        channels += 32 * depth
        if depth != 16:
            layers += [*bn_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), *pooled_head(channels))


WORKLOADS: dict[str, Callable[[int], Workload]] = {  # From the batch size.
    "densenet121": lambda batch: image_classifier(densenet121(), batch, _PIXELS),
    "mobilenet": lambda batch: image_classifier(mobilenet().model, batch, _PIXELS),
    "resnet50": lambda batch: image_classifier(resnet50().model, batch, _PIXELS),
    "bert": bert_base,
}


def make_arm(name: str, workload: Workload, device: str) -> Callable[..., Any]:
    model = copy.deepcopy(workload.model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    if name in ("serial", "auto"):
        return opweave.TrainStep(model, optimizer, workload.loss_fn, schedule=name, strict=True)
    loss_fn = torch.compile(workload.loss_fn, mode="reduce-overhead") if name == "compile" else workload.loss_fn

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_fn(model, *batch).backward()
        optimizer.step()

    return step


def block_s(arm: Callable[..., Any], batch: Sequence[torch.Tensor], steps: int) -> float:
    synchronize = torch.get_device_module(batch[0].device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        arm(*batch)
    synchronize()
    return (time.perf_counter() - began) / steps


def release_unused() -> int:
    """Returns the bytes that stay reserved."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def race(workload: Workload, device: str, rounds: int, names: Sequence[str] = ARMS) -> dict[str, Any]:
    """Memory is what the allocator reserves for an arm over settled steps, since that includes a graph's pool."""
    torch.compiler.reset()
    batch = [part.to(device) for part in workload.make_batch()]
    arms, memory_bytes = {}, {}
    for name in names:
        before_bytes, arms[name] = release_unused(), make_arm(name, workload, device)
        for call in range(_MOST_WARM_UP):
            if call < _LEAST_WARM_UP or not getattr(arms[name], "settled", True):
                arms[name](*batch)
        block_s(arms[name], batch, 2)
        release_unused()
        block_s(arms[name], batch, 2)
        memory_bytes[name] = torch.cuda.memory_reserved() - before_bytes
    times_s, shuffler = {name: list[float]() for name in names}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            times_s[name].append(block_s(arms[name], batch, _STEPS))
    seconds = {name: median(own) for name, own in times_s.items()}
    facts = arms["auto"].report().to_dict()["gpu"] or {}
    return {
        **{f"{name} ms": own_s * 1e3 for name, own_s in seconds.items()},
        **{f"auto vs {name}": seconds[name] / seconds["auto"] for name in names if name != "auto"},
        **{f"{name} MiB": memory_bytes[name] >> 20 for name in ("serial", "auto")},
        **{key: facts.get(key) for key in ("plan", "ops_on_second_stream", "no_graph_because")},
    }

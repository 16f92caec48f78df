"""Race eager, torch.compile's CUDA graphs, `serial` and `auto` on one GPU. Run nothing else on it meanwhile."""

import argparse
import copy
import gc
import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from harness import print_table
from models import DenseLayer, bn_conv, classify, conv_bn, mobilenet, pooled_head, resnet50
from torch import nn

import opweave

ARMS = ("eager", "compile", "serial", "auto")
_LEAST_WARM_UP, _MOST_WARM_UP, _STEPS = 5, 100, 10


def densenet121() -> nn.Module:
    channels, layers = 64, [conv_bn(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for depth in (6, 12, 24, 16):
        layers += [DenseLayer(channels + 32 * layer, 32) for layer in range(depth)]
        channels += 32 * depth
        if depth != 16:
            layers += [*bn_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), *pooled_head(channels))


MODELS = {"densenet121": densenet121, "mobilenet": lambda: mobilenet().model, "resnet50": lambda: resnet50().model}


def make_arm(name: str, model: nn.Module) -> Callable[..., Any]:
    model = copy.deepcopy(model).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    if name in ("serial", "auto"):
        return opweave.TrainStep(model, optimizer, classify, schedule=name, strict=True)
    loss_fn = torch.compile(classify, mode="reduce-overhead") if name == "compile" else classify

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss_fn(model, *batch).backward()
        optimizer.step()

    return step


def block_s(arm: Callable[..., Any], batch: tuple[torch.Tensor, ...], steps: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        arm(*batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def reserved_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def race(model: nn.Module, size: int, pixels: int, rounds: int) -> dict[str, float]:
    """Memory is what the allocator reserves for an arm over settled steps, since that includes a graph's pool."""
    torch.compiler.reset()
    batch = torch.randn(size, 3, pixels, pixels, device="cuda"), torch.randint(10, (size,), device="cuda")
    arms, memory = {}, {}
    for name in ARMS:
        before, arms[name] = reserved_bytes(), make_arm(name, model)
        for call in range(_MOST_WARM_UP):
            if call < _LEAST_WARM_UP or not getattr(arms[name], "settled", True):
                arms[name](*batch)
        block_s(arms[name], batch, 2)
        reserved_bytes()
        block_s(arms[name], batch, 2)
        memory[name] = torch.cuda.memory_reserved() - before
    times_s, shuffler = {name: list[float]() for name in ARMS}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(ARMS, len(ARMS)):
            times_s[name].append(block_s(arms[name], batch, _STEPS))
    seconds = {name: median(own) for name, own in times_s.items()}
    ratios = {f"auto vs {name}": seconds[name] / seconds["auto"] for name in ARMS[:-1]}
    return (
        {f"{name} ms": own * 1e3 for name, own in seconds.items()}
        | ratios
        | {"memory / serial": memory["auto"] / memory["serial"]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 64])
    parser.add_argument("--pixels", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("Skipped: this needs a CUDA device, and torch built for it.")
        return
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}. Target: 1.15x serial, in 1.1x its memory.")
    rows = {
        f"{name}, batch {size}": race(MODELS[name](), size, options.pixels, options.rounds)
        for name in options.models
        for size in options.batches
    }
    print_table(rows, means=[*(f"auto vs {name}" for name in ARMS[:-1]), "memory / serial"])


if __name__ == "__main__":
    main()

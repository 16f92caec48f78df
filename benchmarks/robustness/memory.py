"""Peak resident memory of a whole run, over eager's: the first calls, validation between steps, and later calls.

Each figure is a fresh process with an empty cache of plans, from its start to its end. Validation is plain eager work
on a batch of several times the size, of which opweave is not told.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import opweave
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.workloads.models import MODELS, Workload, classify, conv_bn, image_classifier, pooled_head
from opweave.machine.heap import peak_resident_bytes
from opweave.runtime.cpu.build import load_executor

MIB = 2**20
ROUTES = ("eager", "TrainStep", "compile", "backend")
VALIDATION_BATCHES, VALIDATIONS = 3, 2
EAGER_STEPS = 5  # Its steps are all alike from the second on.
SETTLED_STEPS, _FORGET_THE_PEAK = 7, "5"


class Decoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(DecoderBlock(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions))).flatten(0, 1)


class DecoderBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.projections(x).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def decoder(vocabulary: int = 50_000, batch: int = 8, length: int = 128) -> Workload:
    """Its logits are most of its memory."""

    def make_batch() -> tuple[torch.Tensor, ...]:
        return torch.randint(vocabulary, (batch, length)), torch.randint(vocabulary, (batch * length,))

    return Workload(Decoder(vocabulary, 128, 2, length), classify, make_batch)


def shallow() -> Workload:
    """Three convolutions, with activations of 64 MiB each."""
    layers = [conv_bn(3, 16, 3), conv_bn(16, 16, 3), conv_bn(16, 16, 3), *pooled_head(16)]
    return image_classifier(nn.Sequential(*layers), batch=64, pixels=128)


WORKLOADS: dict[str, Callable[[], Workload]] = {"decoder": decoder, "shallow": shallow, **MODELS}


def step_through(route: str, workload: Workload) -> Callable[..., Any]:
    model, optimizer = workload.model, torch.optim.Adam(workload.model.parameters(), 1e-4)
    if route == "TrainStep":
        return opweave.TrainStep(model, optimizer, workload.loss_fn, strict=True)
    called = torch.compile(model, backend="opweave") if route == "backend" else model

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        workload.loss_fn(called, *batch).backward()
        optimizer.step()

    return opweave.compile(step, strict=True) if route == "compile" else step


def validate(workload: Workload) -> None:
    batches = [workload.make_batch() for _ in range(VALIDATION_BATCHES)]
    workload.model.eval()
    with torch.no_grad():
        workload.loss_fn(workload.model, *map(torch.cat, zip(*batches, strict=True)))
    workload.model.train()


def peak_of_call(step: Callable[..., Any], workload: Workload) -> int:
    Path("/proc/self/clear_refs").write_text(_FORGET_THE_PEAK)
    step(*workload.make_batch())
    return peak_resident_bytes()


def train(model: str, route: str, steps: int) -> dict[str, float]:
    workload = WORKLOADS[model]()
    step = step_through(route, workload)
    for _ in range(min(steps, EAGER_STEPS) if route == "eager" else steps):
        step(*workload.make_batch())
    training_bytes = peak_resident_bytes()
    settled_bytes = [peak_of_call(step, workload) for _ in range(SETTLED_STEPS)]
    for _ in range(VALIDATIONS):
        validate(workload)
        step(*workload.make_batch())
    whole_bytes = max(training_bytes, *settled_bytes, peak_resident_bytes())
    return {"training": training_bytes / MIB, "settled": median(settled_bytes) / MIB, "whole": whole_bytes / MIB}


def main() -> None:
    options = parse_arguments(__doc__, models=tuple(WORKLOADS), steps=50)
    rows = {}
    with empty_cache("OPWEAVE_CACHE") as cache:
        load_executor()
        for model in options.models:
            peaks = {}
            for route in ROUTES:
                shutil.rmtree(Path(cache) / "plans", ignore_errors=True)
                peaks[route] = in_child("train", model, route, options.steps)
                print(model, route, peaks[route], flush=True)
            for part, name in (
                ("training", model),
                ("settled", f"{model}, settled"),
                ("whole", f"{model}, with validation"),
            ):
                eager_mib = peaks["eager"][part]
                rows[name] = {"eager MiB": round(eager_mib)} | {
                    route: peaks[route][part] / eager_mib for route in ROUTES[1:]
                }
    print_table(rows, means=())


if __name__ == "__main__":
    serve_if_child({"train": train})
    main()

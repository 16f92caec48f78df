"""Predicted against measured peak memory, for each strategy, on ranks of this machine.

The measured figure is the fullest rank's peak resident size while it trains, above what it had after a tiny step.
A pipeline's schedule is named, since `auto` may choose another in the run than in the prediction.
Memory that ranks share is resident in each of them, and counts only for its owner.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import opweave
from benchmarks.measuring.cluster_runs import command
from benchmarks.measuring.testbed import Testbed
from benchmarks.measuring.two_ranks import shared_cache
from benchmarks.workloads.cluster_models import convolutional, dense
from benchmarks.workloads.models import Workload, classify, conv_bn, image_classifier, pooled_head
from benchmarks.workloads.waiting_models import Residual

_MICROBATCHES, _MOST_CALLS = 4, 70
_MIB = 2**20
MODELS = {  # From the number of micro-batches. The first is mostly weights, and the second mostly activations.
    "dense": lambda microbatches: dense(256 * microbatches, 1536),
    "convolutional": lambda microbatches: convolutional(256 * microbatches),
    "transformer": lambda microbatches: transformer(32 * microbatches),
    "residual": lambda microbatches: residual(64 * microbatches),
}
CASES = {  # Ranks, the strategy, and the flags that predict it.
    "single": (1, None, "all-reduce --workers 1"),
    "all-reduce": (2, opweave.DataParallel(), "all-reduce --workers 2"),
    "deferred": (2, opweave.DataParallel(defer_updates=True), "all-reduce --workers 2 --defer-updates"),
    "sharded": (2, opweave.DataParallel(shard_optimizer=True), "all-reduce --workers 2 --shard-optimizer"),
    "pipeline": (
        2,
        opweave.Pipeline(_MICROBATCHES, "1f1b"),
        f"pipeline --workers 2 --microbatches {_MICROBATCHES} --schedule 1f1b",
    ),
    "sync-ps": (3, opweave.ParameterServer(asynchronous=False), "sync-ps --workers 2"),
    "async-ps": (3, opweave.ParameterServer(), "async-ps --workers 2"),
}


def transformer(batch: int, width: int = 384, length: int = 32) -> Workload:
    blocks = [nn.TransformerEncoderLayer(width, 6, 4 * width, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(4000, width), *blocks, nn.Flatten(), nn.Linear(length * width, 10))
    return Workload(model, classify, lambda: (torch.randint(4000, (batch, length)), torch.randint(10, (batch,))))


def residual(batch: int, width: int = 256) -> Workload:
    blocks = [Residual(conv_bn(width, width, 3), conv_bn(width, width, 3)) for _ in range(4)]
    return image_classifier(nn.Sequential(conv_bn(3, width, 3, 2), *blocks, *pooled_head(width)), batch, 16)


def _status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _step_of(workload: Workload, strategy: object = None) -> opweave.TrainStep:
    optimizer = torch.optim.Adam(workload.model.parameters())
    return opweave.TrainStep(workload.model, optimizer, workload.loss_fn, parallel=strategy, strict=True)


def train(model: str, name: str, folder: Path) -> None:
    with _step_of(tiny := dense(8, 16)) as step:
        while not step.settled:
            step(*tiny.make_batch())
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before_bytes = _status_bytes("VmRSS")
    workload = MODELS[model](_MICROBATCHES if name == "pipeline" else 1)
    with _step_of(workload, CASES[name][1]) as step:
        if step.is_server:
            step.serve()
        else:
            torch.manual_seed(0)
            for _ in range(_MOST_CALLS):
                step(*workload.make_batch())
                if step.settled:
                    break
        others_bytes = _status_bytes("RssShmem") * (1 - 1 / CASES[name][0])
        peak_bytes = _status_bytes("VmHWM") - others_bytes - before_bytes
        (folder / f"{name}-{os.environ['RANK']}.txt").write_text(str(peak_bytes))
        if name == "single":
            step.save_profile(folder / "profile.json")


def row_of(model: str, name: str, folder: str) -> str:
    ranks, _, flags = CASES[name]
    with Testbed(ranks) as testbed:
        testbed.run([sys.executable, __file__, "--as-rank", model, name, folder])
    peaks = [json.loads(Path(folder, f"{name}-{rank}.txt").read_text()) / _MIB for rank in range(ranks)]
    (point,) = command("predict", Path(folder, "profile.json"), "--strategy", *flags.split())["points"]
    predicted, listed = point["peak_bytes"] / _MIB, ", ".join(f"{peak:.0f}" for peak in peaks)
    return f"| {model} | {name} | {listed} | {predicted:.0f} | {predicted / max(peaks) - 1:+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print("| model | strategy | measured MiB, by rank | predicted | error |\n|---|---|---:|---:|---:|")
    with shared_cache(), tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            for name in dict.fromkeys(["single", *options.cases]):
                print(row_of(model, name, folder), flush=True)


if __name__ == "__main__":
    train(*sys.argv[2:4], Path(sys.argv[4])) if sys.argv[1:2] == ["--as-rank"] else main()

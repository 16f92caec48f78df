"""Race DataParallel and DDP on two ranks, over a rate-limited link (as root) and loopback. Run nothing else."""

import argparse
import copy
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import opweave
from benchmarks.measuring.arms import LEARNING_RATE
from benchmarks.measuring.harness import print_table
from benchmarks.measuring.testbed import set_rate_from_rank
from benchmarks.measuring.two_ranks import (
    RANKS,
    Batch,
    RankArm,
    interleave_blocks,
    on_two_ranks,
    serve_if_rank,
    shared_cache,
    speedups,
)
from benchmarks.workloads.models import MODELS, Workload

STRATEGIES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "defer": {"defer_updates": True},
    "sharded": {"shard_optimizer": True},
    "in-order": {"schedule": "in-order", "defer_updates": True},
    "reverse-first-k": {"schedule": "reverse-first-k", "defer_updates": True},
}
ARMS = ("ddp", *STRATEGIES)
DEFAULT_ARMS = {"limited": ("ddp", "defer", "in-order"), "loopback": ("ddp", "defaults", "sharded")}
LINKS = ("limited", "loopback")
_CALLS_BEFORE_TIMING = 30  # One process visits eager soon after it starts, also from a warm cache.
_STARTING_BYTES_PER_S = 125e6  # Until the ranks have measured their compute time.


def pytorch_arm(workload: Workload, channels_last: bool, bucket_mb: float) -> RankArm:
    """The ordinary loop under DDP, with fused Adam."""
    layout = torch.channels_last if channels_last else torch.preserve_format
    model = copy.deepcopy(workload.model).to(memory_format=layout)
    model = DistributedDataParallel(model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        workload.loss_fn(model, *batch).backward()
        optimizer.step()

    def make_batch() -> Batch:
        return tuple(part.to(memory_format=layout) if part.dim() == 4 else part for part in workload.make_batch())

    return RankArm(step, make_batch)


def opweave_arm(workload: Workload, strategy: str | None = None) -> RankArm:
    """A TrainStep: data parallel, or alone if there is no strategy."""
    model = copy.deepcopy(workload.model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    if strategy is None:
        step = opweave.TrainStep(model, optimizer, workload.loss_fn, strict=True, threads=1)
        for _ in range(_CALLS_BEFORE_TIMING):
            step(*workload.make_batch())
        return RankArm(step, workload.make_batch)
    parallel = opweave.DataParallel(**STRATEGIES[strategy])
    step = opweave.TrainStep(model, optimizer, workload.loss_fn, strict=True, parallel=parallel)
    return RankArm(step, workload.make_batch, step.synchronize)


def machine_busy_s() -> float:
    """All cores' time in programs and the kernel. The kernel's work on packets is charged to no process."""
    user, nice, system, _, _, hard_interrupts, soft_interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard_interrupts + soft_interrupts) / os.sysconf("SC_CLK_TCK")


def fit_link(workload: Workload, wire_share: float, rounds: int, steps: int) -> dict[str, float]:
    """Sets the link's rate from our step on one rank, measured while the other computes too."""
    (alone_s,) = interleave_blocks({"alone": opweave_arm(workload)}, rounds, steps).values()
    # In an all-reduce over two ranks, each sends and receives the gradients' size once.
    gradient_bytes = sum(parameter.nbytes for parameter in workload.model.parameters() if parameter.requires_grad)
    bytes_per_s = gradient_bytes / (wire_share * alone_s)
    if dist.get_rank() == 0:
        set_rate_from_rank(bytes_per_s)
    leaving, arriving = torch.zeros(2, gradient_bytes, dtype=torch.uint8)

    def both_ways() -> None:
        other = 1 - dist.get_rank()
        for work in (dist.irecv(arriving, other), dist.isend(leaving, other)):
            work.wait()

    began, busy_before_s = time.perf_counter(), machine_busy_s()
    (wire_s,) = interleave_blocks({"wire": RankArm(both_ways, tuple)}, rounds=3, steps=2).values()
    core_share = (machine_busy_s() - busy_before_s) / (time.perf_counter() - began) / RANKS
    return {"Mbit/s": 8 * bytes_per_s / 1e6, "wire": wire_s * 1e3, "of that on a core": core_share * wire_s * 1e3}


def measure(model: str, wire_share: float | None, chosen: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    options = argparse.Namespace(**flags)
    torch.manual_seed(0)
    workload = MODELS[model](options.small)
    torch.manual_seed(1 + dist.get_rank())  # The same weights, but batches of its own.
    facts = fit_link(workload, wire_share, options.rounds, options.steps) if wire_share else {}
    buckets_mb = options.buckets if "ddp" in chosen else []
    peers = {f"DDP {size:g} MB": pytorch_arm(workload, options.channels_last, size) for size in buckets_mb}
    ours = {name: opweave_arm(workload, name) for name in chosen if name in STRATEGIES}
    alone = {"alone": opweave_arm(workload)} if facts else {}  # Again, since the machine's speed drifts.
    seconds = interleave_blocks(peers | ours | alone, options.rounds, options.steps)
    times_ms = {name: seconds[name] * 1e3 for name in alone | ours}
    row = facts | ({"best DDP": min(seconds[name] for name in peers) * 1e3} if peers else {}) | times_ms
    main_arm = next(iter(ours), "")
    if main_arm and facts:
        row[f"{main_arm}: share of the limit"] = max(row["alone"], row["wire"]) / row[main_arm]
    if main_arm and (simulated_s := ours[main_arm].step.report().to_dict()["parallel"]["simulated_step_s"]):
        row["simulated / measured"] = simulated_s / seconds[main_arm]
    return row | speedups(row, (main_arm, "best DDP"))


def race(link: str, options: argparse.Namespace) -> None:
    is_limited, rows = link == "limited", {}
    settings = {"chosen": options.arms or DEFAULT_ARMS[link], "flags": vars(options)}
    for model in options.models:
        for share in options.wire if is_limited else [None]:
            name = f"{model}, wire {share:g}" if share else model
            rows[name] = on_two_ranks(
                _STARTING_BYTES_PER_S if share else None, model=model, wire_share=share, **settings
            )
            print(name, rows[name], file=sys.stderr, flush=True)
    print(f"\n{'Rate-limited link' if is_limited else 'Loopback'}, ms a step and speedups:")
    print_table(rows, means=list(next(iter(rows.values())))[-1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["bert", "resnet50", "mobilenet"])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, help=f"default: {DEFAULT_ARMS}")
    parser.add_argument("--buckets", nargs="+", type=float, default=[1, 5, 25], help="DDP's bucket sizes in MB")
    parser.add_argument(
        "--wire", nargs="+", type=float, default=[0.5, 1, 1.5], help="gradients' time on the link / our step"
    )
    parser.add_argument("--channels-last", action="store_true", help="give DDP that layout")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a block")
    parser.add_argument("--small", action="store_true", help="tiny models, to check that the benchmark runs")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, two ranks of one thread.")
    with shared_cache():
        for link in options.links:
            race(link, options)


if __name__ == "__main__":
    serve_if_rank(measure)
    main()

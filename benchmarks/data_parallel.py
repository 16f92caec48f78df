"""Race DataParallel and DDP on two ranks, over a rate-limited link (as root) and loopback. Run nothing else."""

import argparse
import copy
import sys
from typing import Any

import torch
import torch.distributed as dist
from arms import LEARNING_RATE
from harness import print_table
from models import MODELS, Workload
from testbed import set_rate_from_rank
from torch.nn.parallel import DistributedDataParallel
from two_ranks import Batch, RankArm, interleave_blocks, on_two_ranks, serve_if_rank, shared_cache, speedups

import opweave

STRATEGIES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "defer": {"defer_updates": True},
    "in-order": {"schedule": "in-order", "defer_updates": True},
    "reverse-first-k": {"schedule": "reverse-first-k", "defer_updates": True},
}
ARMS = ("ddp", *STRATEGIES)
LOOPBACK_ARMS = ("ddp", "defaults", "defer")
LINKS = ("limited", "loopback")
_STARTING_BYTES_PER_S = 125e6  # Until the ranks have measured their compute time.


def pytorch_arm(workload: Workload, channels_last: bool, bucket_mb: float | None = None) -> RankArm:
    """The ordinary loop with fused Adam: under DDP, or alone if there is no bucket size."""
    layout = torch.channels_last if channels_last else torch.preserve_format
    model = copy.deepcopy(workload.model).to(memory_format=layout)
    if bucket_mb is not None:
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
        return RankArm(step, workload.make_batch)
    parallel = opweave.DataParallel(**STRATEGIES[strategy])
    step = opweave.TrainStep(model, optimizer, workload.loss_fn, strict=True, parallel=parallel)
    return RankArm(step, workload.make_batch, step.synchronize)


def fit_link(workload: Workload, wire_share: float, channels_last: bool, rounds: int, steps: int) -> dict[str, float]:
    """Sets the link's rate from the compute time of a rank alone, measured while the other computes too."""
    alone = {"eager alone": pytorch_arm(workload, channels_last), "opweave alone": opweave_arm(workload)}
    eager_s, opweave_s = interleave_blocks(alone, rounds, steps).values()
    wire_s = wire_share * eager_s
    # In an all-reduce over two ranks, each sends and receives the gradients' size once.
    gradient_bytes = sum(parameter.nbytes for parameter in workload.model.parameters() if parameter.requires_grad)
    if dist.get_rank() == 0:
        set_rate_from_rank(gradient_bytes / wire_s)
    dist.barrier()
    return {
        "gradients MB": gradient_bytes / 1e6,
        "Mbit/s": 8 * gradient_bytes / wire_s / 1e6,
        "wire ms": wire_s * 1e3,
        "eager alone ms": eager_s * 1e3,
        "opweave alone ms": opweave_s * 1e3,
        "wire / eager": wire_s / eager_s,
        "wire / opweave": wire_s / opweave_s,
    }


def measure(model: str, link: str, chosen: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    options = argparse.Namespace(**flags)
    torch.manual_seed(0)
    workload = MODELS[model](options.small)
    torch.manual_seed(1 + dist.get_rank())  # The same weights, but batches of its own.
    facts = (
        fit_link(workload, options.wire, options.channels_last, options.rounds, options.steps)
        if link == "limited"
        else {}
    )
    buckets_mb = options.buckets if "ddp" in chosen else []
    peers = {f"DDP {size:g} MB": pytorch_arm(workload, options.channels_last, size) for size in buckets_mb}
    ours = {name: opweave_arm(workload, name) for name in chosen if name in STRATEGIES}
    seconds = interleave_blocks(peers | ours, options.rounds, options.steps)
    if peers:
        seconds["best DDP"] = min(seconds[name] for name in peers)
    return {"link": facts, "seconds": seconds}


def race(link: str, options: argparse.Namespace) -> None:
    limited = link == "limited"
    chosen = options.arms or (ARMS if limited else LOOPBACK_ARMS)
    links, times_ms, ratios = {}, {}, {}
    for model in options.models:
        result = on_two_ranks(
            _STARTING_BYTES_PER_S if limited else None, model=model, link=link, chosen=chosen, flags=vars(options)
        )
        print(link, model, result, file=sys.stderr, flush=True)
        seconds = result["seconds"]
        links[model] = result["link"]
        times_ms[model] = {name: step_s * 1e3 for name, step_s in seconds.items()}
        ratios[model] = speedups(seconds, ("defer", "best DDP"), ("defer", "in-order"), ("defaults", "best DDP"))
    if limited:
        print("\nThe rate-limited links:")
        print_table(links, means=["wire / eager", "wire / opweave"])
    print(f"\n{'Rate-limited link' if limited else 'Loopback'}, ms a step and speedups:")
    print_table({model: times_ms[model] | ratios[model] for model in ratios}, means=list(ratios[options.models[0]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["bert", "resnet50", "mobilenet"])
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, help=f"default: all; on loopback {' '.join(LOOPBACK_ARMS)}")
    parser.add_argument("--buckets", nargs="+", type=float, default=[1, 5, 25], help="DDP's bucket sizes in MB")
    parser.add_argument("--wire", type=float, default=0.75, help="the gradients' time on the link / eager's step")
    parser.add_argument("--channels-last", action="store_true", help="give DDP and eager that layout")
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

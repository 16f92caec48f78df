"""Race Pipeline and PyTorch's pipeline schedules on two ranks over loopback. Run nothing else meanwhile."""

import argparse
import copy
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.nn import functional as F

import opweave
from benchmarks.measuring.arms import LEARNING_RATE
from benchmarks.measuring.two_ranks import (
    RANKS,
    RankArm,
    interleave_blocks,
    on_two_ranks,
    serve_if_rank,
    shared_cache,
    speedups,
)
from benchmarks.workloads.models import Workload

BLOCKS = 8


@dataclass(frozen=True)
class Peer:
    schedule: Callable[..., Any]
    stage_ranks: tuple[int, ...]


PEERS = {
    "GPipe": Peer(pipelining.ScheduleGPipe, (0, 1)),
    "1F1B": Peer(pipelining.Schedule1F1B, (0, 1)),
    "Interleaved1F1B": Peer(pipelining.ScheduleInterleaved1F1B, (0, 1, 0, 1)),
    "InterleavedZeroBubble": Peer(pipelining.ScheduleInterleavedZeroBubble, (0, 1, 0, 1)),
    "ZBVZeroBubble": Peer(pipelining.ScheduleZBVZeroBubble, (0, 1, 1, 0)),
    "DualPipeV": Peer(pipelining.ScheduleDualPipeV, (0, 1, 1, 0)),
}
SCHEDULES = ("gpipe", "1f1b", "fast-forward", "modulo", "auto")
ARMS = ("alone", *PEERS, *SCHEDULES)


class RefusedError(Exception):
    """A schedule does not take this number of micro-batches."""


def regress(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs), targets)


def transformer_blocks(small: bool, rows: int = 8) -> Workload:
    """Equal blocks and nothing else, so that the peers' even cut is the best one. Alike on all ranks."""
    width, tokens = (16, 4) if small else (256, 64)
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(BLOCKS)]
    generator = torch.Generator().manual_seed(0)
    return Workload(
        nn.Sequential(*blocks),
        regress,
        lambda: tuple(torch.randn(rows, tokens, width, generator=generator) for _ in ("inputs", "targets")),
    )


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)


def alone_arm(workload: Workload, microbatches: int) -> RankArm:
    """Each rank runs all of the micro-batches through the whole model, in eager."""
    model = copy.deepcopy(workload.model)
    optimizer = adam(model)

    def step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        losses = []
        for microbatch in zip(*(part.chunk(microbatches) for part in batch), strict=True):
            loss = workload.loss_fn(model, *microbatch)
            (loss / microbatches).backward()
            losses.append(loss.detach())
        optimizer.step()
        return torch.stack(losses).mean()

    return RankArm(step, workload.make_batch)


def pytorch_arm(workload: Workload, microbatches: int, peer: Peer) -> RankArm:
    count = len(peer.stage_ranks)
    size = BLOCKS // count
    parts = {
        index: copy.deepcopy(workload.model[index * size : (index + 1) * size])
        for index, rank in enumerate(peer.stage_ranks)
        if rank == dist.get_rank()
    }
    stages = [pipelining.PipelineStage(part, index, count, torch.device("cpu")) for index, part in parts.items()]
    try:
        schedule = peer.schedule(stages if count > RANKS else stages[0], microbatches, loss_fn=F.mse_loss)
    except ValueError as error:
        raise RefusedError(error) from error
    optimizer = adam(nn.ModuleList(parts.values()))

    def step(inputs: Tensor, targets: Tensor) -> Tensor | None:
        """Only the rank of the last stage learns the loss."""
        optimizer.zero_grad()
        losses: list[Tensor] = []
        for_first_stage = [inputs] if 0 in parts else []
        for_last_stage = {"target": targets, "losses": losses} if count - 1 in parts else {}
        schedule.step(*for_first_stage, **for_last_stage, return_outputs=False)
        optimizer.step()
        return torch.stack(losses).detach().mean() if losses else None

    return RankArm(step, workload.make_batch)


def opweave_arm(workload: Workload, microbatches: int, schedule: str) -> RankArm:
    model = copy.deepcopy(workload.model)
    parallel = opweave.Pipeline(microbatches, schedule=schedule)
    step = opweave.TrainStep(model, adam(model), workload.loss_fn, strict=True, parallel=parallel)
    return RankArm(step, workload.make_batch)


def build_arm(name: str, workload: Workload, microbatches: int) -> RankArm:
    if name in PEERS:
        return pytorch_arm(workload, microbatches, PEERS[name])
    return opweave_arm(workload, microbatches, name) if name in SCHEDULES else alone_arm(workload, microbatches)


def check_first_losses(arms: Mapping[str, RankArm], workload: Workload) -> None:
    batch = workload.make_batch()
    expected = workload.loss_fn(workload.model, *batch).item()
    for name, arm in arms.items():
        loss = arm.step(*batch)
        if loss is not None and not math.isclose(loss.item(), expected, rel_tol=1e-5):
            raise RuntimeError(f"The first loss of {name} is {loss.item()}, but the whole model's is {expected}.")


def measure(microbatches: int, chosen: list[str], rounds: int, steps: int, small: bool) -> dict[str, Any]:
    workload = transformer_blocks(small)
    arms, refusals = {}, {}
    for name in chosen:
        try:
            arms[name] = build_arm(name, workload, microbatches)
        except RefusedError as error:
            refusals[name] = str(error)
    check_first_losses(arms, workload)
    seconds = interleave_blocks(arms, rounds, steps)
    facts = {name: arms[name].step.report().to_dict()["parallel"] for name in SCHEDULES if name in arms}
    simulated = {name: own["simulated_step_s"] / seconds[name] for name, own in facts.items()}
    return {"seconds": seconds, "refusals": refusals, "simulated": simulated}


def table_column(result: Mapping[str, Any], chosen: list[str]) -> dict[str, str]:
    seconds = dict(result["seconds"])
    cells = {f"{name} ms": f"{seconds[name] * 1e3:.1f}" if name in seconds else "refused" for name in chosen}
    if peers := [name for name in PEERS if name in seconds]:
        cells["PyTorch's best"] = best = min(peers, key=seconds.__getitem__)
        seconds["PyTorch's best"] = seconds[best]
    ratios = speedups(seconds, ("auto", "GPipe"), ("auto", "PyTorch's best"), ("auto", "gpipe"))
    ratios |= {f"{name}: simulated / measured": ratio for name, ratio in result["simulated"].items()}
    return cells | {name: f"{ratio:.2f}" for name, ratio in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microbatches", nargs="+", type=int, choices=(1, 2, 4, 8), default=[2, 4])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS, help="PyTorch's are capitalised")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in a block")
    parser.add_argument("--small", action="store_true", help="a tiny model, to check that the benchmark runs")
    options = parser.parse_args()
    settings = {"chosen": options.arms, "rounds": options.rounds, "steps": options.steps, "small": options.small}
    columns = {}
    with shared_cache():
        for microbatches in options.microbatches:
            result = on_two_ranks(None, microbatches=microbatches, **settings)
            print(microbatches, result, file=sys.stderr, flush=True)
            columns[f"{microbatches} micro-batches"] = table_column(result, options.arms)
    print(f"torch {torch.__version__}, two ranks of one thread. Capitalised schedules are PyTorch's.")
    print("\n| | " + " | ".join(columns) + " |\n|---" + "|---:" * len(columns) + "|")
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print(f"| {row} | " + " | ".join(column.get(row, "") for column in columns.values()) + " |")


if __name__ == "__main__":
    serve_if_rank(measure)
    main()

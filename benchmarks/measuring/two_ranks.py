"""Runs a measurement on two ranks of one thread each, and times its arms in interleaved blocks."""

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import opweave
from benchmarks.measuring.harness import empty_cache
from benchmarks.measuring.testbed import Testbed, TestbedError
from opweave.runtime.cpu.build import load_executor

RANKS = 2
_RANK_FLAG = "--as-rank"
_WARM_UP_STEPS = 2  # DDP rebuilds its buckets in its second step.
_MOST_SETTLING_STEPS = 300

Batch = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class RankArm:
    step: Callable[..., Any]
    make_batch: Callable[[], Batch]
    finish_block: Callable[[], None] = lambda: None


def serve_if_rank(measure: Callable[..., dict[str, Any]]) -> None:
    if sys.argv[1:2] != [_RANK_FLAG]:
        return
    rank = int(os.environ["RANK"])
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= RANKS:
        # Before gloo starts its threads, which then share the rank's core.
        os.sched_setaffinity(0, {cores[rank * len(cores) // RANKS]})
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    result = measure(**json.loads(sys.argv[3]))
    if rank == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
    sys.exit()


def on_two_ranks(bytes_per_s: float | None, /, **arguments: Any) -> dict[str, Any]:
    """What this script's measurement returns on rank 0, over a link of that rate or else over loopback."""
    try:
        with Testbed(RANKS, bytes_per_s, "stock") as testbed, tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            testbed.run([sys.executable, sys.argv[0], _RANK_FLAG, str(result), json.dumps(arguments)])
            return json.loads(result.read_text())
    except TestbedError as error:
        sys.exit(str(error))


@contextmanager
def shared_cache() -> Iterator[None]:
    """One cache for all ranks of a run, with the executor built."""
    with nullcontext() if os.environ.get("OPWEAVE_CACHE") else empty_cache("OPWEAVE_CACHE"):
        load_executor()
        yield


def is_ready(step: object) -> bool:
    """Whether it has settled, and its close races are over."""
    if not isinstance(step, opweave.TrainStep):
        return True
    race = getattr(step._ranks, "_race", None)
    return step.settled and (race is None or race.is_over)


def warm_up(name: str, arm: RankArm) -> None:
    began = time.perf_counter()
    steps = 0
    while steps < _WARM_UP_STEPS or not is_ready(arm.step):
        if steps == _MOST_SETTLING_STEPS:
            raise RuntimeError(f"{name} has not settled after {steps} steps.")
        arm.step(*arm.make_batch())
        steps += 1
    arm.finish_block()
    if dist.get_rank() == 0:
        print(f"{name}: ready after {steps} steps, {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)


def time_block_s(arm: RankArm, steps: int) -> float:
    """Seconds a step over consecutive steps, on the slower rank.

    Work can spill from one call into the next. After one untimed step, the timed ones inherit as much as they leave.
    The batches are made beforehand, since a pause between steps would give the link free time.
    """
    first, *timed = [arm.make_batch() for _ in range(1 + steps)]
    dist.barrier()
    arm.step(*first)
    began = time.perf_counter()
    for batch in timed:
        arm.step(*batch)
    step_s = torch.tensor((time.perf_counter() - began) / steps, dtype=torch.float64)
    arm.finish_block()
    dist.all_reduce(step_s, dist.ReduceOp.MAX)
    return step_s.item()


def interleave_blocks(arms: Mapping[str, RankArm], rounds: int, steps: int) -> dict[str, float]:
    """Median seconds a step, alike on all ranks. Each round gives every arm one block, in a new order."""
    for name, arm in arms.items():
        warm_up(name, arm)
    times_s: dict[str, list[float]] = {name: [] for name in arms}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(arms), len(arms)):
            times_s[name].append(time_block_s(arms[name], steps))
    for arm in arms.values():
        if isinstance(arm.step, opweave.TrainStep):
            arm.step.close()
    return {name: median(times) for name, times in times_s.items()}


def speedups(seconds: Mapping[str, float], *pairs: tuple[str, str]) -> dict[str, float]:
    """How many times faster the first of each pair is, for the pairs that were measured."""
    return {f"{arm} vs {peer}": seconds[peer] / seconds[arm] for arm, peer in pairs if {arm, peer} <= seconds.keys()}

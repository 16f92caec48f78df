"""Runs many short training jobs on one testbed, each on its first hosts, and measures their throughput."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import opweave
from benchmarks.measuring.testbed import Testbed
from benchmarks.workloads.cluster_models import CLUSTER_MODELS

_RANK_FLAG = "--as-rank"
_MOST_SETTLING_CALLS, _PROFILED_CALLS = 300, 32
_WARM_UP_UPDATES, _WARM_UP_S = 1, 1.5
_BLOCKS = 3
STEP = "step = opweave.TrainStep(model, optimizer, loss_fn, parallel=opweave.{})"


@dataclass(frozen=True)
class Network:
    link: str = "jumbo"
    bytes_per_s: float | None = None  # None is one host.

    def testbed(self, hosts: int) -> Testbed:
        return Testbed(hosts, self.bytes_per_s, self.link)


@dataclass(frozen=True)
class Run:
    """`code` makes `step`. Each turn is a count of workers; further asynchronous workers sit it out."""

    model: str
    hosts: int
    code: str
    turns: Sequence[int]
    batch: int
    updates: int = 0  # How many are timed in each block, if the workers keep in step.
    seconds: float = 0.0  # How long each block is timed, if they do not.
    profile: str = ""  # Where to save one that is taken in turns with the timed blocks, since machines drift.
    profile_threads: int = 1


def command(*arguments: object) -> Any:
    """What `opweave ... --json` prints."""
    words = [sys.executable, "-m", "opweave", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


class LoneProcess:
    """Trains alone, to be profiled."""

    def __init__(self, model: str, threads: int) -> None:
        self._workload, self._threads = CLUSTER_MODELS[model](), threads
        optimizer = torch.optim.Adam(self._workload.model.parameters())
        self.step = opweave.TrainStep(self._workload.model, optimizer, self._workload.loss_fn, strict=True)
        while not self.step.settled:
            self.train(1)
        self.train(_PROFILED_CALLS)

    def train(self, calls: int) -> None:
        torch.set_num_threads(self._threads)
        for _ in range(calls):
            self.step(*self._workload.make_batch())
        torch.set_num_threads(1)


_lone_process = cache(LoneProcess)


def save_profile(model: str, path: Path) -> None:
    LoneProcess(model, threads=1).step.save_profile(path)


def save_calibration(network: Network, hosts: int, path: Path) -> None:
    with network.testbed(hosts) as testbed:
        testbed.run([sys.executable, "-m", "opweave", "calibrate", "--output", str(path)])


def measure(network: Network, runs: Sequence[Run]) -> list[list[float]]:
    """By run and turn: the calls that all workers together finish in a second."""
    with network.testbed(max(run.hosts for run in runs)) as testbed, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.json")
        path.write_text(json.dumps([asdict(run) for run in runs]))
        testbed.run([sys.executable, __file__, _RANK_FLAG, str(path)], timeout_s=300 + 120 * len(runs))
        return json.loads(path.read_text())


def _meet(store: dist.Store, name: str, count: int) -> None:
    if store.add(name, 1) == count:
        store.set(f"{name}/all", "here")
    store.wait([f"{name}/all"])


def _take_turn(run: Run, step: opweave.TrainStep, make_batch: Any) -> float:
    began, ends, updates = time.monotonic(), [0.0], 0
    if run.seconds:
        window = [_WARM_UP_S, _WARM_UP_S + run.seconds]
        while ends[-1] < window[1]:
            step(*make_batch())
            ends.append(time.monotonic() - began)
        return float(np.diff(np.interp(window, ends, np.arange(len(ends))))[0]) / run.seconds
    while updates < _WARM_UP_UPDATES + run.updates:
        step(*make_batch())
        updates += step.updated
        ends = [time.monotonic()] if step.updated and updates == _WARM_UP_UPDATES else [*ends, time.monotonic()]
    return (len(ends) - 1) / (ends[-1] - ends[0])


def _train(run: Run, store: dist.Store, rank: int) -> None:
    torch.manual_seed(0)
    workload = CLUSTER_MODELS[run.model](run.batch)
    names = {"opweave": opweave, "model": workload.model, "loss_fn": workload.loss_fn}
    exec(
        run.code[:-1] + ", strict=True)",
        names | {"optimizer": torch.optim.Adam(workload.model.parameters())},
        made := {},
    )
    with made["step"] as step:
        if step.is_server:
            return step.serve()
        for _ in range(_MOST_SETTLING_CALLS):
            step(*workload.make_batch())
            if step.settled and step.updated:
                break
        workers, is_profiler = max(run.turns), run.profile and rank == run.hosts - 1
        blocks = _BLOCKS if run.profile else 1
        for block, (turn, count) in product(range(blocks), enumerate(run.turns)):
            _meet(store, f"before {block} {turn}", workers)
            if is_profiler:
                with torch.random.fork_rng():  # A pipeline's ranks must go on drawing the same batches.
                    _lone_process(run.model, run.profile_threads).train(_PROFILED_CALLS // blocks // len(run.turns) + 1)
            _meet(store, f"turn {block} {turn}", workers)
            if rank >= run.hosts - count:
                store.add(f"rate {turn}", round(1e6 * _take_turn(run, step, workload.make_batch) / blocks))
        if is_profiler:
            _lone_process(run.model, run.profile_threads).step.save_profile(run.profile)
        _meet(store, "end", workers)


def _serve(path: Path) -> None:
    rank, hosts, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), []
    torch.set_num_threads(1)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    everyone = dist.TCPStore(*address, hosts, rank == 0, timedelta(minutes=10))
    for number, run in enumerate(Run(**fields) for fields in json.loads(path.read_text())):
        store = dist.PrefixStore(f"run {number}", everyone)
        _meet(store, "start", hosts)
        if rank < run.hosts:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=run.hosts)
            _train(run, store, rank)
            dist.destroy_process_group()
        _meet(store, "done", hosts)
        results.append([store.add(f"rate {turn}", 0) / 1e6 for turn in range(len(run.turns))])
        if rank == 0:
            print(run, results[-1], file=sys.stderr, flush=True)
    _meet(everyone, "over", hosts)
    if rank == 0:
        path.write_text(json.dumps(results))
        time.sleep(1)  # The store ends with this process.


if __name__ == "__main__" and sys.argv[1:2] == [_RANK_FLAG]:
    _serve(Path(sys.argv[2]))

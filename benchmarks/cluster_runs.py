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
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from testbed import Testbed, set_rate_from_rank
from waiting_models import BATCH, WAITING_MODELS

import opweave

_RANK_FLAG = "--as-rank"
_MOST_SETTLING_CALLS, _PROFILED_CALLS = 300, 24
_WARM_UP_UPDATES, _TIMED_UPDATES = 1, 3
_WARM_UP_S = 2.5


@dataclass(frozen=True)
class Run:
    """`code` makes `step`. Each turn is (bytes a second, workers); further asynchronous workers sit it out."""

    model: str
    hosts: int
    code: str
    turns: Sequence[tuple[float, int]]
    batch: int = BATCH
    asynchronous_s: float = 0.0  # How long each turn is timed, if the workers do not keep in step.


def command(*arguments: object) -> Any:
    """What `opweave ... --json` prints."""
    words = [sys.executable, "-m", "opweave", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def save_profile(model: str, path: Path) -> None:
    """From one process on one thread. The second step is as a rank's, and leaves its plan in the cache for them."""
    torch.set_num_threads(1)
    for accumulate in (2, 1):
        workload = WAITING_MODELS[model]()
        optimizer = torch.optim.Adam(workload.model.parameters())
        with opweave.TrainStep(workload.model, optimizer, workload.loss_fn, strict=True, accumulate=accumulate) as step:
            while not step.settled:
                step(*workload.make_batch())
            for _ in range(_PROFILED_CALLS * (accumulate == 1)):
                step(*workload.make_batch())
            step.save_profile(path)


def save_calibration(bytes_per_s: float, path: Path) -> None:
    with Testbed(2, bytes_per_s) as testbed:
        testbed.run([sys.executable, "-m", "opweave", "calibrate", "--output", str(path)])


def measure(runs: Sequence[Run]) -> list[list[float]]:
    """By run and turn: the calls that all workers together finish in a second."""
    with (
        Testbed(max(run.hosts for run in runs), runs[0].turns[0][0]) as testbed,
        tempfile.TemporaryDirectory() as folder,
    ):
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
    if run.asynchronous_s:
        window = [_WARM_UP_S, _WARM_UP_S + run.asynchronous_s]
        while ends[-1] < window[1]:
            step(*make_batch())
            ends.append(time.monotonic() - began)
        return float(np.diff(np.interp(window, ends, np.arange(len(ends))))[0]) / run.asynchronous_s
    while updates < _WARM_UP_UPDATES + _TIMED_UPDATES:
        step(*make_batch())
        updates += step.updated
        ends = [time.monotonic()] if step.updated and updates == _WARM_UP_UPDATES else [*ends, time.monotonic()]
    return (len(ends) - 1) / (ends[-1] - ends[0])


def _train(run: Run, store: dist.Store, rank: int) -> None:
    torch.manual_seed(0)
    workload = WAITING_MODELS[run.model](run.batch)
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
        workers = max(count for _, count in run.turns)
        for turn, (bytes_per_s, count) in enumerate(run.turns):
            _meet(store, f"before {turn}", workers)
            if rank == run.hosts - 1:
                set_rate_from_rank(bytes_per_s)
            _meet(store, f"turn {turn}", workers)
            if rank >= run.hosts - count:
                store.add(f"rate {turn}", round(1e6 * _take_turn(run, step, workload.make_batch)))
        _meet(store, "end", workers)


def _serve(path: Path) -> None:
    rank, hosts, results = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), []
    torch.set_num_threads(1)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    everyone = dist.TCPStore(*address, hosts, rank == 0, timedelta(minutes=10))
    for number, run in enumerate(Run(**fields) for fields in json.loads(path.read_text())):
        store = dist.PrefixStore(f"run {number}", everyone)
        if rank == 0:
            set_rate_from_rank(run.turns[0][0])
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

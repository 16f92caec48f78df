"""The cases of `checkup.py --cores`."""

import copy
import json
import os
import platform
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector

import opweave
from benchmarks.measuring.arms import LEARNING_RATE, SCHEDULES, Arm, Tuning, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.testbed import Testbed
from benchmarks.measuring.two_ranks import RankArm, time_block_s, warm_up
from benchmarks.speed import lanes
from benchmarks.workloads.models import MODELS, Workload
from opweave.machine.cores import allowance, processor, read_cores
from opweave.runtime.cpu.build import load_executor

_ROUNDS, _BLOCKS, _REPORTS = 7, 3, 5
_MOST_DIFFERENCE = {"loss": 1e-3, "gradient": 0.1}  # Of the norm. Batch norm magnifies rounding in a deep network.
_CALLS_FOR_CLOSE_RACES = {"auto": 130, "serial": 30, "width": 30, "hill-climb": 30}  # They follow settling.
_BATCHES = 4  # For each update, however many ranks share them.


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    return {"processor": processor()[0], "cores": allowance().cores, "sockets": allowance().sockets, **versions}


def built() -> dict[str, Any]:
    began = time.perf_counter()
    load_executor()
    return {"build s": time.perf_counter() - began}


def confine_to(first: int, count: int) -> None:
    """Physical cores, with their hyper-threads.

    The process starts again, since OpenMP decides how long its idle threads spin from the cores that it first saw.
    """
    cores = sorted(read_cores(os.sched_getaffinity(0)), key=lambda core: (-core.speed, core.node))
    if len(cores) > count:
        os.sched_setaffinity(0, {cpu for core in cores[first : first + count] for cpu in core.cpus})
        os.execv(sys.executable, sys.orig_argv)
    torch.set_num_threads(count)


def raced(model: str, cores: int) -> dict[str, Any]:
    confine_to(0, cores)
    workload = MODELS[model]()
    arms = {schedule: replace(scheduled(workload, schedule), threads=cores) for schedule in SCHEDULES}
    settling_s = {schedule: settle(arm)[1] for schedule, arm in arms.items()}
    for schedule, arm in arms.items():
        for _ in range(_CALLS_FOR_CLOSE_RACES[schedule]):
            arm.timed_step_s()
    differences = [differences_from_eager(arm, workload) for arm in arms.values()]
    counts = {max(cores >> halvings, 1) for halvings in range(3)}
    eager = {threads: plain_loop(workload, Tuning(threads=threads)) for threads in counts}
    eager_s = interleave(eager, rounds=2)
    threads = min(eager_s, key=eager_s.__getitem__)
    seconds = interleave(arms | {"eager": eager[threads]}, _ROUNDS)
    return {
        "eager ms": seconds["eager"] * 1e3,
        "eager's best threads": threads,
        **{f"{schedule} vs eager": seconds["eager"] / seconds[schedule] for schedule in SCHEDULES},
        "auto vs serial": seconds["serial"] / seconds["auto"],
        **{f"{kind} difference": max(own[kind] for own in differences) for kind in _MOST_DIFFERENCE},
        **losses_of(arms["auto"]),
        "auto runs in tiles": any(run.untiled for run in arms["auto"].step.report().runs),
        "auto's settling s": settling_s["auto"],
    }


def differences_from_eager(arm: Arm, workload: Workload) -> dict[str, float]:
    """Of one step from the same state."""
    model, batch = arm.model, workload.make_batch()
    twin = copy.deepcopy(workload.model)
    twin.load_state_dict(model.state_dict())
    with torch.random.fork_rng(devices=[]):
        expected = workload.loss_fn(twin, *batch)
        expected.backward()
    loss = arm.step(*batch)
    own, eagers = (
        parameters_to_vector(weight.grad.contiguous() for weight in each.parameters() if weight.grad is not None)
        for each in (model, twin)
    )
    found = {"loss": abs(float(loss / expected.detach()) - 1), "gradient": float((own - eagers).norm() / eagers.norm())}
    assert all(found[kind] <= most for kind, most in _MOST_DIFFERENCE.items()), f"it differs from eager: {found}"
    return found


def losses_of(arm: Arm) -> dict[str, float]:
    """Where its time goes. The overhead is all of a call that lies outside the executor's run."""
    samples = []
    for _ in range(_REPORTS):
        arm.timed_step_s()  # Making a report has cooled the caches.
        step_s, facts = arm.timed_step_s(), arm.step.report().to_dict()
        samples.append(
            {
                "simulator's error": facts["simulated_s"] and facts["simulated_s"] / facts["makespan_s"] - 1,
                "idle": 1 - facts["core_use"],
                "overhead": 1 - facts["makespan_s"] / step_s,
            }
        )
    known = {key: [sample[key] for sample in samples if sample[key] is not None] for key in samples[0]}
    return {key: median(values) for key, values in known.items() if values}


def on_ranks(model: str, cores: int) -> dict[str, Any]:
    """The same updates on the same cores. The jobs run one after the other."""
    seconds = {}
    for ranks in (count for count in (1, 2, 4) if count <= cores):
        with Testbed(ranks) as testbed, tempfile.TemporaryDirectory() as folder:
            testbed.run([sys.executable, __file__, model, str(cores // ranks), result := f"{folder}/seconds"])
            seconds[ranks] = json.loads(Path(result).read_text())
    one_s = seconds.pop(1)
    return {"one process ms": one_s * 1e3} | {f"{ranks} ranks vs one": one_s / own for ranks, own in seconds.items()}


def train_as_rank(model: str, cores: int, result: Path) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    confine_to(rank * cores, cores)
    torch.distributed.init_process_group("gloo")
    workload = MODELS[model]()

    def make_batch() -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.cat, zip(*(workload.make_batch() for _ in range(_BATCHES // ranks)), strict=True)))

    optimizer = torch.optim.Adam(workload.model.parameters(), LEARNING_RATE)
    parallel = opweave.DataParallel() if ranks > 1 else None
    with opweave.TrainStep(workload.model, optimizer, workload.loss_fn, parallel=parallel, strict=True) as step:
        warm_up(f"{ranks} ranks", arm := RankArm(step, make_batch))
        step_s = median(time_block_s(arm, 3) for _ in range(_BLOCKS))
    if rank == 0:
        result.write_text(json.dumps(step_s))
    torch.distributed.destroy_process_group()


def waiting() -> dict[str, Any]:
    return {f"{name}: {column}": value for name, row in lanes.measure().items() for column, value in row.items()}


if __name__ == "__main__":
    train_as_rank(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))

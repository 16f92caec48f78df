"""Settles a step beside a busy process, and sees how it does under that load and after it. Eager may win here."""

import argparse
import copy
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import opweave
from benchmarks.measuring.arms import LEARNING_RATE, Arm, Tuning, interleave, plain_loop, settle
from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from benchmarks.workloads.models import MODELS, Workload, square_mlp
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem

WORKLOADS = {"mlp 256": lambda: square_mlp(256), **MODELS}
_CALLS_UNDER_LOAD, _CALLS_TO_RECOVER = 150, 500
_ROUNDS = 10


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def train_step(workload: Workload) -> Arm:
    model = copy.deepcopy(workload.model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    return Arm(opweave.TrainStep(model, optimizer, workload.loss_fn), workload.make_batch)


def total_s(arm: Arm, calls: int) -> float:
    return sum(arm.timed_step_s() for _ in range(calls))


def measure(name: str) -> dict[str, float]:
    assert executor_problem() is None
    workload, plans = WORKLOADS[name](), Path(os.environ["OPWEAVE_CACHE"]) / "plans"
    settle(quiet := train_step(workload))
    total_s(quiet, _CALLS_UNDER_LOAD)
    shutil.rmtree(plans)
    disturbed, cached, eager = train_step(workload), train_step(workload), plain_loop(workload, Tuning())
    with busy_process():
        settle(disturbed)
        total_s(disturbed, _CALLS_UNDER_LOAD)
        # Totals, since load makes a few calls very long.
        turns_s = [(total_s(eager, 10), total_s(disturbed, 10)) for _ in range(_ROUNDS)]
    settle(cached)
    assert cached.step.report().to_dict()["from_cache"]
    total_s(cached, _CALLS_TO_RECOVER)
    total_s(disturbed, _CALLS_TO_RECOVER)
    times_s = interleave({"quiet": quiet, "disturbed": disturbed, "cached": cached}, 3 * _ROUNDS)
    return {
        "under load / eager": sum(eager_s for eager_s, _ in turns_s) / sum(own_s for _, own_s in turns_s),
        "afterwards / quiet": times_s["quiet"] / times_s["disturbed"],
        "from the cache / quiet": times_s["quiet"] / times_s["cached"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["mlp 256", "ncf"])
    options = parser.parse_args()
    with empty_cache("OPWEAVE_CACHE"):
        rows = {name: in_child("measure", name) for name in options.models}
    print(f"{processor()[0]}; ratios are of speed.")
    print_table(rows, means=[])


if __name__ == "__main__":
    serve_if_child({"measure": measure})
    main()

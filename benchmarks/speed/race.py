"""Race eager, torch.compile, a stronger peer and every schedule. Run nothing else meanwhile.

--peers FOLDER keeps the peers' tuning and compiled code for the next run.
"""

import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring.arms import SCHEDULES, Tuning, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.measuring.peers import MEASUREMENTS, Peers, prepared
from benchmarks.workloads.models import MODELS
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor


def auto_start(model: str) -> dict[str, Any]:
    steps, seconds = settle(scheduled(MODELS[model](), "auto"))
    return {"steps": steps, "seconds": seconds}


def race(model: str, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    workload, peers = MODELS[model](), Peers(**settings)
    schedules = {schedule: scheduled(workload, schedule) for schedule in SCHEDULES}
    warm_steps = {schedule: settle(arm)[0] for schedule, arm in schedules.items()}["auto"]
    others = {
        "eager": plain_loop(workload, Tuning()),
        "tuned": plain_loop(workload, Tuning(**peers.tuning)),
        "compile": plain_loop(workload, Tuning(**peers.tuning), compile_loss=True),
    }
    with peers.strong(model) as strong:
        seconds = interleave(others | schedules | {"strong": strong}, rounds)
    assert all(arm.step.report().to_dict()["scheduled_fraction"] == 1 for arm in schedules.values())
    return {"seconds": seconds, "warm_steps": warm_steps}


def main() -> None:
    options = parse_arguments(__doc__, rounds=24, peers="")
    speed, costs = {}, {}
    with empty_cache("OPWEAVE_CACHE") as cache, tempfile.TemporaryDirectory() as scratch:
        load_executor()
        for model in options.models:
            shutil.rmtree(f"{cache}/plans", ignore_errors=True)
            peers = prepared(model, Path(options.peers or scratch).resolve())
            start = in_child("auto_start", model)
            result = in_child("race", model, asdict(peers), options.rounds)
            seconds = result["seconds"]
            speed[model] = {"eager ms": seconds["eager"] * 1e3} | {
                arm: seconds["eager"] / seconds[arm] for arm in ("tuned", "compile", "strong", *SCHEDULES)
            }
            costs[model] = {
                "steps to settle": start["steps"],
                "with a warm cache": result["warm_steps"],
                "settling s": start["seconds"],
                "compile's first step s": peers.compile_s,
                "ratio": start["seconds"] / peers.compile_s,
            }
            print(model, peers, speed[model], costs[model], file=sys.stderr, flush=True)
    print(f"{processor()[0]}; torch {torch.__version__}, {torch.get_num_threads()} threads.")
    print_table(speed, means=list(speed[options.models[0]])[1:])
    print_table(costs, means=["ratio"])


if __name__ == "__main__":
    serve_if_child(MEASUREMENTS | {function.__name__: function for function in (auto_start, race)})
    main()

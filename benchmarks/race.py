"""Race eager, torch.compile, a stronger peer and every schedule, beside two limits. Run nothing else meanwhile.

--peers FOLDER keeps the peers' tuning and compiled code for the next run.
"""

import shutil
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
from arms import SCHEDULES, Tuning, interleave, plain_loop, scheduled, settle
from harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from limits import ArithmeticLimit, WorkLimit
from models import MODELS
from peers import MEASUREMENTS, Peers, prepared

from opweave.runtime.cpu.build import load_executor

_SIMULATOR_STEPS = 11
_RIVALS, _LIMITS = ("compile", "strong", "serial"), ("work limit", "arithmetic limit")


def auto_start(model: str) -> dict[str, Any]:
    arm = scheduled(MODELS[model](), "auto")
    steps, seconds = settle(arm)
    makespans_s, outside, idle = [], [], []
    for _ in range(_SIMULATOR_STEPS):  # None of these steps informs the simulator's costs.
        arm.timed_step_s()  # The report's own work leaves the caches cold.
        step_s = arm.timed_step_s()
        makespans_s.append((facts := arm.step.report().to_dict())["makespan_s"])
        outside.append(1 - facts["makespan_s"] / step_s)
        idle.append(1 - facts["core_use"])
    losses = {"in Python": median(outside), "cores idle": median(idle)}
    return {
        "steps": steps,
        "seconds": seconds,
        "simulator": facts["simulated_s"] / median(makespans_s),
        "losses": losses,
    }


def race(model: str, settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    workload, peers = MODELS[model](), Peers(**settings)
    schedules = {schedule: scheduled(workload, schedule) for schedule in SCHEDULES}
    warm_steps = {schedule: settle(arm)[0] for schedule, arm in schedules.items()}["auto"]
    others = {
        "eager": plain_loop(workload, Tuning()),
        "tuned": plain_loop(workload, Tuning(**peers.tuning)),
        "compile": plain_loop(workload, Tuning(**peers.tuning), compile_loss=True),
        "work limit": WorkLimit(workload),
        "arithmetic limit": ArithmeticLimit(workload),
    }
    with peers.strong(model) as strong:
        seconds = interleave(others | schedules | {"strong": strong}, rounds)
    assert all(arm.step.report().to_dict()["scheduled_fraction"] == 1 for arm in schedules.values())
    return {"seconds": seconds, "warm_steps": warm_steps}


def main() -> None:
    options = parse_arguments(__doc__, rounds=24, peers="")
    speed, margins, costs = {}, {}, {}
    with empty_cache("OPWEAVE_CACHE") as cache, tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        load_executor()
        build_s = time.perf_counter() - began
        for model in options.models:
            shutil.rmtree(f"{cache}/plans", ignore_errors=True)
            peers = prepared(model, Path(options.peers or scratch).resolve())
            start = in_child("auto_start", model)
            result = in_child("race", model, asdict(peers), options.rounds)
            seconds = result["seconds"]
            speed[model] = {"eager ms": seconds["eager"] * 1e3} | {
                arm: seconds["eager"] / seconds[arm] for arm in ("tuned", "compile", "strong", *SCHEDULES)
            }
            margins[model] = (
                {"auto ms": seconds["auto"] * 1e3}
                | {f"auto / {arm}": seconds[arm] / seconds["auto"] for arm in (*_RIVALS, *_LIMITS)}
                | {"serial / work limit": seconds["work limit"] / seconds["serial"]}
                | start["losses"]
            )
            costs[model] = {
                "steps to settle": start["steps"],
                "with a warm cache": result["warm_steps"],
                "settling s": start["seconds"],
                "compile's first step s": peers.compile_s,
                "ratio": start["seconds"] / peers.compile_s,
                "simulated / measured": start["simulator"],
            }
            print(model, peers, speed[model], margins[model], costs[model], file=sys.stderr, flush=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; the executor was built in {build_s:.0f} s.")
    for table in (speed, margins):
        print_table(table, means=list(table[options.models[0]])[1:])
    print_table(costs, means=["ratio"])
    print(f"\nMedian simulator error: {median(abs(row['simulated / measured'] - 1) for row in costs.values()):.1%}")


if __name__ == "__main__":
    serve_if_child(MEASUREMENTS | {function.__name__: function for function in (auto_start, race)})
    main()

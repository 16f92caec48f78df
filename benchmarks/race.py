"""Race plain eager, eager tuned by hand, torch.compile and every schedule. Run nothing else meanwhile."""

import shutil
import sys
import time
from dataclasses import asdict
from statistics import median
from typing import Any

import torch
from arms import SCHEDULES, Tuning, best_tuning, interleave, plain_loop, scheduled, settle
from harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from models import MODELS

from opweave.runtime.cpu.build import built_library

_SIMULATOR_STEPS = 11


def tune(model: str) -> dict[str, Any]:
    return asdict(best_tuning(MODELS[model]()))


def compile_start(model: str, tuning: dict[str, Any]) -> dict[str, Any]:
    return {"seconds": plain_loop(MODELS[model](), Tuning(**tuning), compile_loss=True).timed_step_s()}


def auto_start(model: str) -> dict[str, Any]:
    arm = scheduled(MODELS[model](), "auto")
    steps, seconds = settle(arm)
    makespans_s = []
    for _ in range(_SIMULATOR_STEPS):  # None of these steps informs the simulator's costs.
        arm.timed_step_s(), arm.timed_step_s()  # The report's own work leaves the caches cold.
        makespans_s.append((facts := arm.step.report().to_dict())["makespan_s"])
    return {"steps": steps, "seconds": seconds, "simulator": facts["simulated_s"] / median(makespans_s)}


def race(model: str, tuning: dict[str, Any], rounds: int) -> dict[str, Any]:
    workload = MODELS[model]()
    schedules = {schedule: scheduled(workload, schedule) for schedule in SCHEDULES}
    warm_steps = {schedule: settle(arm)[0] for schedule, arm in schedules.items()}["auto"]
    peers = {
        "eager": plain_loop(workload, Tuning()),
        "tuned": plain_loop(workload, Tuning(**tuning)),
        "compile": plain_loop(workload, Tuning(**tuning), compile_loss=True),
    }
    seconds = interleave(peers | schedules, rounds)
    assert all(arm.step.report().to_dict()["scheduled_fraction"] == 1 for arm in schedules.values())
    return {"seconds": seconds, "warm_steps": warm_steps}


def main() -> None:
    options = parse_arguments(__doc__, rounds=24)
    speed, costs = {}, {}
    with empty_cache("OPWEAVE_CACHE") as cache:
        began = time.perf_counter()
        built_library()
        build_s = time.perf_counter() - began
        for model in options.models:
            shutil.rmtree(f"{cache}/plans", ignore_errors=True)
            with empty_cache("TORCHINDUCTOR_CACHE_DIR"):
                tuning = in_child("tune", model)
                compile_s = in_child("compile_start", model, tuning)["seconds"]
                start = in_child("auto_start", model)
                result = in_child("race", model, tuning, options.rounds)
            seconds = result["seconds"]
            speed[model] = (
                {"eager ms": seconds["eager"] * 1e3}
                | {arm: seconds["eager"] / seconds[arm] for arm in ("tuned", "compile", *SCHEDULES)}
                | {f"auto / {arm}": seconds[arm] / seconds["auto"] for arm in ("compile", "serial")}
            )
            costs[model] = {
                "steps to settle": start["steps"],
                "with a warm cache": result["warm_steps"],
                "settling s": start["seconds"],
                "compile's first step s": compile_s,
                "ratio": start["seconds"] / compile_s,
                "simulated / measured": start["simulator"],
            }
            print(model, tuning, speed[model], costs[model], file=sys.stderr, flush=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; the executor was built in {build_s:.0f} s.")
    print_table(speed, means=list(speed[options.models[0]])[1:])
    print_table(costs, means=["ratio"])
    print(f"\nMedian simulator error: {median(abs(row['simulated / measured'] - 1) for row in costs.values()):.1%}")


if __name__ == "__main__":
    serve_if_child({function.__name__: function for function in (tune, compile_start, auto_start, race)})
    main()

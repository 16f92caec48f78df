"""Time `auto` beside eager, `serial` and two limits, and measure its settling. Run nothing else meanwhile."""

import sys
import time
from statistics import median
from typing import Any

from benchmarks.measuring.arms import Arm, Tuning, finish_close_races, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.measuring.limits import ArithmeticLimit, WorkLimit
from benchmarks.workloads.models import MODELS
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor

_OBSERVED_STEPS = 11


def _inside_a_step(arm: Arm) -> dict[str, float]:
    makespans_s, outside, idle = [], [], []
    for _ in range(_OBSERVED_STEPS):  # None of these steps informs the simulator's costs.
        arm.timed_step_s()  # The report's own work leaves the caches cold.
        step_s = arm.timed_step_s()
        makespans_s.append((facts := arm.step.report().to_dict())["makespan_s"])
        outside.append(1 - facts["makespan_s"] / step_s)
        idle.append(1 - facts["core_use"])
    simulated = facts["simulated_s"] / median(makespans_s)
    return {"in Python": median(outside), "cores idle": median(idle), "simulated / measured": simulated}


def measure(model: str, rounds: int) -> dict[str, Any]:
    workload = MODELS[model]()
    auto, serial = scheduled(workload, "auto"), scheduled(workload, "serial")
    steps, settling_s = settle(auto)
    inside = _inside_a_step(auto)
    finish_close_races(auto)
    settle(serial)
    others = {
        "eager": plain_loop(workload, Tuning()),
        "serial": serial,
        "work limit": WorkLimit(workload),
        "arithmetic limit": ArithmeticLimit(workload),
    }
    seconds = interleave(others | {"auto": auto}, rounds)
    assert all(arm.step.report().to_dict()["scheduled_fraction"] == 1 for arm in (auto, serial))
    ratios = {f"auto / {arm}": seconds[arm] / seconds["auto"] for arm in others}
    return {"auto ms": seconds["auto"] * 1e3} | ratios | inside | {"steps to settle": steps, "settling s": settling_s}


def main() -> None:
    options = parse_arguments(__doc__, rounds=12)
    rows = {}
    with empty_cache("OPWEAVE_CACHE"):
        began = time.perf_counter()
        load_executor()
        print(f"{processor()[0]}; the executor was built in {time.perf_counter() - began:.0f} s.", flush=True)
        for model in options.models:
            rows[model] = in_child("measure", model, options.rounds)
            print(model, rows[model], file=sys.stderr, flush=True)
    print_table(rows, means=[column for column in rows[options.models[0]] if column.startswith("auto /")])


if __name__ == "__main__":
    serve_if_child({"measure": measure})
    main()

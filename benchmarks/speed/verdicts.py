"""Checks what the race decides and reports, against interleaved loops. Run nothing else meanwhile.

Two `serial` arms, settled apart, show how far identical arms differ.
"""

import argparse
import os
import shutil
from pathlib import Path

from benchmarks.measuring.arms import Arm, Tuning, finish_close_races, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS, Workload, square_mlp
from opweave.machine.cores import processor

WORKLOADS = {"mlp 64": lambda: square_mlp(64), "mlp 256": lambda: square_mlp(256), **MODELS, **FAMILIES}


def settled_afresh(workload: Workload, schedule: str) -> Arm:
    shutil.rmtree(Path(os.environ["OPWEAVE_CACHE"]) / "plans", ignore_errors=True)
    settle(arm := scheduled(workload, schedule))
    return arm


def claim_of(arm: Arm) -> float:
    return arm.step.report().to_dict()["speedup"]


def measure(name: str, rounds: int) -> dict[str, float]:
    workload = WORKLOADS[name]()
    auto = settled_afresh(workload, "auto")
    first_claim = claim_of(auto)
    finish_close_races(auto)
    arms = {"auto": auto, "eager": plain_loop(workload, Tuning())}
    for arm_name in ("serial", "serial again"):
        arms[arm_name] = settled_afresh(workload, "serial")
        finish_close_races(arms[arm_name])
    claim = claim_of(auto)
    times_s = interleave(arms, rounds)
    measured = times_s["eager"] / times_s["auto"]
    return {
        "auto ms": times_s["auto"] * 1e3,
        "speed-up": measured,
        "first claim / that": first_claim / measured,
        "later claim / that": claim / measured,
        "auto / serial": (times_s["serial"] + times_s["serial again"]) / 2 / times_s["auto"],
        "serial / serial": times_s["serial again"] / times_s["serial"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with empty_cache("OPWEAVE_CACHE"):
        rows = {name: in_child("measure", name, options.rounds) for name in options.models}
    print(f"{processor()[0]}; ratios are of speed.")
    print_table(rows, means=["first claim / that", "later claim / that", "auto / serial"])


if __name__ == "__main__":
    serve_if_child({"measure": measure})
    main()

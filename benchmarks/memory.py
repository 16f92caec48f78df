"""Peak resident memory of a whole process, eager and scheduled, and its growth over a long run."""

import resource
from typing import Any

import psutil
from arms import Tuning, plain_loop, scheduled, settle
from harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from models import MODELS

from opweave.runtime.cpu.build import load_executor

MIB = 2**20


def train(model: str, arm_name: str, steps: int) -> dict[str, Any]:
    workload = MODELS[model]()
    arm = plain_loop(workload, Tuning()) if arm_name == "eager" else scheduled(workload, arm_name)
    if arm_name != "eager":
        settle(arm)
    resident = []
    for _ in range(steps):
        arm.timed_step_s()
        resident.append(psutil.Process().memory_info().rss)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"peak": peak_bytes / MIB, "growth": (resident[-1] - resident[steps // 10]) / MIB}


def main() -> None:
    options = parse_arguments(__doc__, steps=1000)
    rows = {}
    with empty_cache("OPWEAVE_CACHE"):
        load_executor()
        for model in options.models:
            eager, auto = in_child("train", model, "eager", 40), in_child("train", model, "auto", options.steps)
            rows[model] = {
                "eager MiB": round(eager["peak"]),
                "auto MiB": round(auto["peak"]),
                "ratio": auto["peak"] / eager["peak"],
                "growth after the first tenth, MiB": auto["growth"],
            }
    print_table(rows, means=["ratio"])


if __name__ == "__main__":
    serve_if_child({"train": train})
    main()

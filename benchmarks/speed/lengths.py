"""500 BERT steps with lengths drawn evenly from 16 to 128, all set-up included. Run nothing else meanwhile.

The arms take turns of ten steps on the same lengths. No plan is cached; the executor's build is timed apart.
"""

import argparse
import random
import time

import torch

from benchmarks.measuring.arms import Tuning, plain_loop, scheduled
from benchmarks.measuring.harness import empty_cache
from benchmarks.workloads.models import bert
from opweave.runtime.cpu.build import load_executor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", choices=["step", "backend"], default="step")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    workload, generator = bert(), random.Random(0)
    with empty_cache("OPWEAVE_CACHE"):
        began = time.perf_counter()
        load_executor()
        build_s = time.perf_counter() - began
        arms = [
            plain_loop(workload, Tuning()),
            scheduled(workload, "auto")
            if options.route == "step"
            else plain_loop(workload, Tuning(), backend="opweave"),
        ]
        totals_s = [0.0, 0.0]
        for _ in range(options.steps // 10):
            batches = [
                (torch.randint(8000, (8, generator.randint(16, 128))), torch.randint(2, (8,))) for _ in range(10)
            ]
            for number, arm in enumerate(arms):
                began = time.perf_counter()
                for batch in batches:
                    arm.step(*batch)
                totals_s[number] += time.perf_counter() - began
    eager_s, ours_s = totals_s
    print(f"eager {eager_s:.1f} s, opweave {ours_s:.1f} s: {eager_s / ours_s:.2f}x")
    print(f"with the executor's build of {build_s:.1f} s, once per machine: {eager_s / (ours_s + build_s):.2f}x")
    if options.route == "step":
        print(f"hit rate {arms[1].step.report().to_dict()['hit_rate']:.0%}")


if __name__ == "__main__":
    main()

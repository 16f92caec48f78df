"""10,000 steps with threads=4 while other processes keep every core busy: no hang, and no growth."""

import faulthandler
import os
import subprocess
import sys

import psutil
import torch

import opweave
from benchmarks.measuring.harness import empty_cache
from benchmarks.workloads.models import ncf

STEPS = 10_000
HANG_S = 120
BUSY = "import time\nend = time.time() + 3600\nwhile time.time() < end: pass"


def main() -> None:
    workload, process = ncf(small=True), psutil.Process()
    optimizer = torch.optim.Adam(workload.model.parameters(), 1e-4)
    step = opweave.TrainStep(workload.model, optimizer, workload.loss_fn, threads=4, schedule="width", strict=True)
    step(*workload.make_batch())
    neighbours = [subprocess.Popen([sys.executable, "-c", BUSY]) for _ in os.sched_getaffinity(0)]
    samples = []
    try:
        for number in range(1, STEPS + 1):
            faulthandler.dump_traceback_later(HANG_S, exit=True)
            step(*workload.make_batch())
            if number % 1000 == 0:
                samples.append((process.memory_info().rss / 2**20, process.num_threads()))
                print(f"step {number}: {samples[-1][0]:.1f} MiB, {samples[-1][1]} threads", flush=True)
    finally:
        for neighbour in neighbours:
            neighbour.kill()
    (first_mib, first_threads), (last_mib, last_threads) = samples[0], samples[-1]
    sys.exit(last_mib > 1.01 * first_mib or last_threads > first_threads)


if __name__ == "__main__":
    with empty_cache("OPWEAVE_CACHE"):
        main()

"""What OPWEAVE_REPRODUCIBLE=1 costs, and whether two runs then agree bit for bit. Run nothing else meanwhile.

The first run has an empty cache. The second has the first one's, and a busy process beside it on every core.
"""

import hashlib
import os
import random
import subprocess
import sys
from typing import Any
from unittest import mock

import torch

from benchmarks.measuring.arms import Arm, interleave, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS
from opweave.machine.cores import allowance, processor
from opweave.runtime.cpu.build import load_executor

WORKLOADS = MODELS | FAMILIES
_STEPS, _CALLS_FOR_CLOSE_RACES = 8, 60
_REPRODUCIBLE = {"OPWEAVE_REPRODUCIBLE": "1"}


class ReproducibleArm:
    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        random.seed(0)  # Some workloads draw their lengths.
        with mock.patch.dict(os.environ, _REPRODUCIBLE):
            self.arm: Arm = scheduled(WORKLOADS[name](), "auto")
        for _ in range(_STEPS):
            self.timed_step_s()

    def timed_step_s(self) -> float:
        with mock.patch.dict(os.environ, _REPRODUCIBLE):
            return self.arm.timed_step_s()

    def digest(self) -> str:
        assert self.arm.model is not None
        tensors = self.arm.model.state_dict().values()
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def digest_of_run(name: str) -> dict[str, Any]:
    return {"digest": ReproducibleArm(name).digest()}


def race(name: str, rounds: int) -> dict[str, Any]:
    digest = (reproducible := ReproducibleArm(name)).digest()
    settle(auto := scheduled(WORKLOADS[name](), "auto"))
    for _ in range(_CALLS_FOR_CLOSE_RACES):
        auto.timed_step_s()
    seconds = interleave({"auto": auto, "reproducible": reproducible}, rounds)
    return {"digest": digest, "share": seconds["auto"] / seconds["reproducible"]}


def digest_under_load(name: str) -> str:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(allowance().cores)]
    try:
        return str(in_child("digest_of_run", name)["digest"])
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def main() -> None:
    options, rows = parse_arguments(__doc__, list(WORKLOADS), rounds=10), {}
    with empty_cache("OPWEAVE_CACHE"):
        load_executor()
        for name in options.models:
            raced = in_child("race", name, options.rounds)
            rows[name] = {
                "of auto's speed": raced["share"],
                "same bits": int(raced["digest"] == digest_under_load(name)),
            }
            print(name, rows[name], file=sys.stderr, flush=True)
    print(processor()[0])
    print_table(rows, means=["of auto's speed"])


if __name__ == "__main__":
    serve_if_child({"race": race, "digest_of_run": digest_of_run})
    main()

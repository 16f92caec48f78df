"""`TrainStep` against eager in float32, in float64 and under bf16 autocast. Run nothing else meanwhile.

Without bf16 instructions, an eager step under autocast can take several seconds.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.measuring.arms import Tuning, interleave, plain_loop, scheduled, settle
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS, Workload
from opweave.machine.cores import processor
from opweave.rewrites.kernels import has_bfloat16_instructions
from opweave.runtime.cpu.build import load_executor

WORKLOADS = MODELS | FAMILIES


def in_float64(workload: Workload) -> Workload:
    def make_batch() -> tuple[torch.Tensor, ...]:
        return tuple(part.double() if part.is_floating_point() else part for part in workload.make_batch())

    return replace(workload, model=workload.model.double(), make_batch=make_batch)


def under_autocast(workload: Workload) -> Workload:
    def loss_fn(model: torch.nn.Module, *batch: torch.Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return workload.loss_fn(model, *batch)

    return replace(workload, loss_fn=loss_fn)


PRECISIONS: dict[str, Callable[[Workload], Workload]] = {
    "float32": replace,
    "float64": in_float64,
    "bf16": under_autocast,
}


def race(name: str, precision: str, rounds: int) -> dict[str, float]:
    workload = PRECISIONS[precision](WORKLOADS[name]())
    settle(ours := scheduled(workload, "auto"))
    seconds = interleave({"eager": plain_loop(workload, Tuning()), "opweave": ours}, rounds)
    return {
        "eager ms": seconds["eager"] * 1e3,
        "opweave ms": seconds["opweave"] * 1e3,
        "speed-up": seconds["eager"] / seconds["opweave"],
    }


def main() -> None:
    options, rows = parse_arguments(__doc__, list(WORKLOADS), rounds=5, precision="float64"), {}
    if options.precision not in PRECISIONS:
        sys.exit(f"--precision must be {' or '.join(PRECISIONS)}")
    with empty_cache("OPWEAVE_CACHE"):
        load_executor()
        for name in options.models:
            rows[name] = in_child("race", name, options.precision, options.rounds)
            print(name, rows[name], file=sys.stderr, flush=True)
    print(f"{processor()[0]}, {'with' if has_bfloat16_instructions() else 'without'} bf16 instructions")
    print_table(rows, means=["speed-up"])


if __name__ == "__main__":
    serve_if_child({"race": race})
    main()

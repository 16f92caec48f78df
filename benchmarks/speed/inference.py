"""Times a settled `opweave.compile` of a model's loss in evaluation mode against eager. Run nothing else meanwhile."""

from typing import Any

import torch

import opweave
from benchmarks.measuring.arms import Arm, interleave, settle
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.speed.releases import WORKLOADS, fallbacks_in
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor


def race(name: str, rounds: int) -> dict[str, float]:
    workload = WORKLOADS[name]()
    model = workload.model.eval()

    def evaluate(*batch: torch.Tensor) -> Any:
        with torch.no_grad():
            return workload.loss_fn(model, *batch)

    settle(ours := Arm(opweave.compile(evaluate, strict=True), workload.make_batch))
    seconds = interleave({"eager": Arm(evaluate, workload.make_batch), "opweave": ours}, rounds)
    if fallbacks := fallbacks_in(ours.step.report().to_dict()):
        raise SystemExit(f"{name} fell back: {'; '.join(fallbacks)}")
    return {f"{arm} ms": own * 1e3 for arm, own in seconds.items()} | {
        "speed-up": seconds["eager"] / seconds["opweave"]
    }


def main() -> None:
    options = parse_arguments(__doc__, list(WORKLOADS), rounds=6)
    with empty_cache("OPWEAVE_CACHE"):
        load_executor()
        rows = {name: in_child("race", name, options.rounds) for name in options.models}
    print(processor()[0])
    print_table(rows, means=["speed-up"])


if __name__ == "__main__":
    serve_if_child({"race": race})
    main()

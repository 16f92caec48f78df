"""Race the compile backend against Inductor, in a plain loop with the optimizer as the user wrote it."""

import sys
from typing import Any

import opweave
from benchmarks.measuring.arms import Tuning, interleave, plain_loop
from benchmarks.measuring.harness import empty_cache, in_child, parse_arguments, print_table, serve_if_child
from benchmarks.workloads.models import MODELS


def race(model: str, rounds: int) -> dict[str, Any]:
    workload = MODELS[model]()
    arms = {
        backend or "eager": plain_loop(workload, Tuning(), backend=backend) for backend in (None, "inductor", "opweave")
    }
    for _ in range(45):
        arms["opweave"].timed_step_s()
    facts = opweave.report(arms["opweave"].model).to_dict()
    assert facts["settled"], facts
    return interleave(arms, rounds) | {"scheduled": facts["scheduled_fraction"]}


def main() -> None:
    options = parse_arguments(__doc__, rounds=12)
    rows = {}
    with empty_cache("OPWEAVE_CACHE"):
        for model in options.models:
            result = in_child("race", model, options.rounds)
            rows[model] = {
                "inductor": result["eager"] / result["inductor"],
                "opweave": result["eager"] / result["opweave"],
                "opweave / inductor": result["inductor"] / result["opweave"],
                "scheduled fraction": result["scheduled"],
            }
            print(model, rows[model], file=sys.stderr, flush=True)
    print_table(rows, means=["inductor", "opweave", "opweave / inductor"])


if __name__ == "__main__":
    serve_if_child({"race": race})
    main()

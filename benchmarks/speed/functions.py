"""Times settled calls of `opweave.compile` against the same function in eager. Run nothing else meanwhile."""

import argparse
import copy
from collections.abc import Callable
from itertools import count
from typing import Any

import opweave
from benchmarks.measuring.arms import Arm, finish_close_races, interleave, settle
from benchmarks.measuring.harness import empty_cache, in_child, print_table, serve_if_child
from benchmarks.workloads.training_steps import STEPS, Gin, Trainer
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem


def arm_of(
    trainer: Trainer, is_compiled: bool, make_batch: Callable[[], Any] | None = None, schedule: str = "auto"
) -> Arm:
    trainer, calls = copy.deepcopy(trainer), count()
    step = opweave.compile(trainer.step, schedule=schedule, strict=True) if is_compiled else trainer.step
    arm = Arm(step, make_batch or (lambda: trainer.batch(next(calls))))
    if is_compiled:
        settle(arm)
        finish_close_races(arm)
    return arm


def measure(name: str, rounds: int) -> dict[str, float]:
    trainer = STEPS[name]()
    arms = {"eager": arm_of(trainer, is_compiled=False), "opweave": arm_of(trainer, is_compiled=True)}
    times_s = interleave(arms, rounds, visit_s=0.2)
    facts = arms["opweave"].step.report().to_dict()
    return {
        "eager ms": times_s["eager"] * 1e3,
        "opweave ms": times_s["opweave"] * 1e3,
        "speed-up": times_s["eager"] / times_s["opweave"],
        "reported": facts["speedup"],
        "one-off s": facts["one_off_s"],
    }


def measure_sizes(rounds: int) -> dict[str, float]:
    """The fixed graph has the mean sizes of the changing ones."""
    gin = Gin()
    arms = {"fixed": arm_of(gin, True, lambda: gin.graphs(gin.rows, 2 * gin.rows)), "changing": arm_of(gin, True)}
    times_s = interleave(arms, rounds, visit_s=0.2)
    return {
        "fixed ms": times_s["fixed"] * 1e3,
        "changing ms": times_s["changing"] * 1e3,
        "changing / fixed": times_s["changing"] / times_s["fixed"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(processor()[0])
    with empty_cache("OPWEAVE_CACHE"):
        assert executor_problem() is None  # It is built once for a machine, so it is no part of a step's one-off cost.
        rows = {name: in_child("measure", name, options.rounds) for name in options.steps}
        gin = rows.pop("gin", None)
        if rows:
            print_table(rows, means=["speed-up"])
        if gin:
            print_table({"gin": gin | in_child("measure_sizes", options.rounds)}, means=[])


if __name__ == "__main__":
    serve_if_child({"measure": measure, "measure_sizes": measure_sizes})
    main()

"""Race this checkout against an earlier commit: the time to settle, and settled steps. Run nothing else meanwhile.

Each version trains in a process of its own, and the two take turns. Kernels and plans are chosen from noisy timings,
so every repeat settles both afresh.
"""

import contextlib
import json
import sys
from statistics import geometric_mean, median

import torch
from arms import interleave, scheduled
from families import FAMILIES
from harness import parse_arguments, print_table
from models import MODELS
from versions import Child, Version, child_in, two_versions

from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem

_DETERMINISTIC_STEPS = 6
_WORKLOADS = MODELS | FAMILIES


def serve(model: str, mode: str) -> None:
    """Make a step for each line of input, and answer with its time. In deterministic mode, give some losses."""
    assert executor_problem() is None
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(mode == "deterministic")
    arm = scheduled(_WORKLOADS[model](), "auto")
    if mode == "deterministic":
        print(json.dumps([arm.step(*arm.make_batch()).item().hex() for _ in range(_DETERMINISTIC_STEPS)]))
        return
    for line in sys.stdin:
        answer = arm.step.report().to_dict() if line.strip() else [arm.timed_step_s(), arm.step.settled]
        print(json.dumps(answer), flush=True)


class Trainer:
    def __init__(self, child: Child) -> None:
        self.child, self.settled = child, False

    def timed_step_s(self) -> float:
        seconds, self.settled = self.child.ask()
        return seconds


def settling_s(arm: Trainer) -> float:
    seconds = 0.0
    while not arm.settled:
        seconds += arm.timed_step_s()
    return seconds


def race(model: str, versions: dict[str, Version], rounds: int) -> dict[str, dict[str, float]]:
    """By version: the seconds to settle, and those of a settled step."""
    with contextlib.ExitStack() as stack:
        arms = {
            name: Trainer(stack.enter_context(child_in(version, __file__, model, "timed")))
            for name, version in versions.items()
        }
        for arm in arms.values():
            arm.child.ask("report")  # Both have started, so neither disturbs the other.
        settling = {name: settling_s(arm) for name, arm in arms.items()}
        steps = interleave(arms, rounds, visit_s=0.15)
        for arm in arms.values():
            facts = arm.child.ask("report")
            assert facts["scheduled_fraction"] == 1, facts
            assert not facts.get("self_check", {}).get("mismatches"), facts
    return {name: {"settling": settling[name], "step": steps[name]} for name in versions}


def deterministic_losses(model: str, version: Version) -> list[str]:
    with child_in(version, __file__, model, "deterministic") as child:
        return child.answer()


def main() -> None:
    options = parse_arguments(__doc__, list(_WORKLOADS), commit="ebf69e9", rounds=10, repeats=3)
    rows = {}
    with two_versions(options.commit) as (earlier, now):
        versions = {"earlier": earlier, "now": now}
        for model in options.models:
            runs = []
            for _ in range(options.repeats):
                versions = dict(reversed(versions.items()))
                runs.append(race(model, versions, options.rounds))
            losses = zip(deterministic_losses(model, earlier), deterministic_losses(model, now), strict=True)
            rows[model] = {
                "settling s": median(run["now"]["settling"] for run in runs),
                "settling / earlier": geometric_mean(
                    run["now"]["settling"] / run["earlier"]["settling"] for run in runs
                ),
                "step ms": median(run["now"]["step"] for run in runs) * 1e3,
                "step / earlier": geometric_mean(run["now"]["step"] / run["earlier"]["step"] for run in runs),
                "deterministic losses that differ": sum(old != new for old, new in losses),
            }
            print(model, rows[model], file=sys.stderr, flush=True)
    print(f"{processor()[0]}; times against {options.commit}, so below 1 is faster.")
    print_table(rows, means=["settling / earlier", "step / earlier"])


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()

"""Race this checkout against an earlier commit: the time to settle, and settled steps. Run nothing else meanwhile.

Each version trains in a process of its own, and the two take turns. Kernels and plans are chosen from noisy timings,
so every repeat settles both afresh.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from arms import interleave, scheduled
from harness import parse_arguments, print_table
from models import MODELS

from opweave.machine.cores import processor
from opweave.runtime.cpu.build import executor_problem

ROOT = Path(__file__).resolve().parent.parent


def serve(model: str) -> None:
    """Make a step for each line of input, and answer with its time."""
    assert executor_problem() is None
    arm = scheduled(MODELS[model](), "auto")
    for line in sys.stdin:
        answer = arm.step.report().to_dict() if line.strip() else [arm.timed_step_s(), arm.step.settled]
        print(json.dumps(answer), flush=True)


class Trainer:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process, self.settled = process, False

    def ask(self, question: str = "") -> Any:
        print(question, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def timed_step_s(self) -> float:
        seconds, self.settled = self.ask()
        return seconds


@contextlib.contextmanager
def trainer(model: str, sources: Path, cache: Path) -> Iterator[Trainer]:
    variables = os.environ | {"PYTHONPATH": str(sources), "OPWEAVE_CACHE": str(cache)}
    command = [sys.executable, __file__, "--serve", model]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Trainer(process)


def settling_s(arm: Trainer) -> float:
    seconds = 0.0
    while not arm.settled:
        seconds += arm.timed_step_s()
    return seconds


def race(model: str, versions: dict[str, Path], scratch: Path, rounds: int) -> dict[str, dict[str, float]]:
    """By version: the seconds to settle, and those of a settled step."""
    with contextlib.ExitStack() as stack:
        arms = {}
        for name, sources in versions.items():
            shutil.rmtree(scratch / name / "plans", ignore_errors=True)
            arms[name] = stack.enter_context(trainer(model, sources, scratch / name))
        for arm in arms.values():
            arm.ask("report")  # Both have started, so neither disturbs the other.
        settling = {name: settling_s(arm) for name, arm in arms.items()}
        steps = interleave(arms, rounds, visit_s=0.15)
        for arm in arms.values():
            facts = arm.ask("report")
            assert facts["scheduled_fraction"] == 1, facts
            assert not facts.get("self_check", {}).get("mismatches"), facts
    return {name: {"settling": settling[name], "step": steps[name]} for name in versions}


def main() -> None:
    options = parse_arguments(__doc__, commit="ebf69e9", rounds=10, repeats=3)
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        archive = subprocess.run(["git", "archive", options.commit, "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        versions = {"earlier": scratch / "src", "now": ROOT / "src"}
        for model in options.models:
            runs = []
            for _ in range(options.repeats):
                versions = dict(reversed(versions.items()))
                runs.append(race(model, versions, scratch, options.rounds))
            rows[model] = {
                "settling s": median(run["now"]["settling"] for run in runs),
                "settling / earlier": geometric_mean(
                    run["now"]["settling"] / run["earlier"]["settling"] for run in runs
                ),
                "step ms": median(run["now"]["step"] for run in runs) * 1e3,
                "step / earlier": geometric_mean(run["now"]["step"] / run["earlier"]["step"] for run in runs),
            }
            print(model, rows[model], file=sys.stderr, flush=True)
    print(f"{processor()[0]}; times against {options.commit}, so below 1 is faster.")
    print_table(rows, means=["settling / earlier", "step / earlier"])


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()

"""Compare `opweave tune` with an exhaustive sweep, on six scripts. Run nothing else meanwhile.

The sweep times every setting in turns with the default. Its three best, the tuner's choice and the published advice are
then started afresh, and time themselves in shuffled turns. The best of those three stands for the sweep.
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.measuring.harness import print_table
from opweave.machine.cores import allowance
from opweave.tune.settings import Setting, Space

SCRIPTS = {
    "inception-training": "PyTorch",
    "mlp-training": "PyTorch",
    "mobilenet-inference": "PyTorch",
    "inception-fit": "TensorFlow",
    "chain-train_on_batch": "TensorFlow",
    "ncf-inference": "TensorFlow",
}
_LEADERS, _AT_ONCE, _SWEEP_ROUNDS, _TURN_S = 3, 4, 2, 0.15

Variables = dict[str, str]


def command_of(script: str) -> list[str]:
    return [
        sys.executable,
        str(Path(__file__).parents[1] / "workloads/scripts" / f"{SCRIPTS[script].lower()}_script.py"),
        script,
    ]


class Copy:
    """A running script that waits for its turn."""

    def __init__(self, script: str, variables: Variables, stack: ExitStack) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        pipes["start_new_session"] = True  # A stopped process is hung up on when its group loses its shell.
        process = subprocess.Popen([*command_of(script), "--turns"], env=os.environ | variables, text=True, **pipes)
        self._process, self._variables = process, variables
        stack.callback(process.communicate)
        stack.callback(process.kill)

    def answer(self) -> float:
        """Its threads may spin while it waits, so it is stopped. If it has crashed, a step takes for ever."""
        line = next((line for line in self._process.stdout if line.startswith("seconds")), "seconds inf")
        self._process.send_signal(signal.SIGSTOP)
        return float(line.split()[1])

    def turn_s(self) -> float:
        self._process.send_signal(signal.SIGCONT)
        try:
            os.write(self._process.stdin.fileno(), f"{_TURN_S}\n".encode())
        except BrokenPipeError:
            print(f"With {self._variables}, it ended with status {self._process.wait()}.", file=sys.stderr)
        return self.answer()


def speedups(script: str, settings: list[Variables], default: Copy, rounds: int) -> list[float]:
    """Over the default: the median of each round's ratio."""
    with ExitStack() as stack:
        copies, ratios = [Copy(script, variables, stack) for variables in settings], []
        for copy in copies:
            copy.answer()
        for _ in range(rounds):
            times_s = {copy: copy.turn_s() for copy in random.sample([default, *copies], len(copies) + 1)}
            ratios.append([times_s[default] / times_s[copy] for copy in copies])
    return list(map(median, zip(*ratios, strict=True)))


def every_setting(space: Space, framework: str) -> list[Variables]:
    """TensorFlow's threads are not OpenMP's, and a lone thread neither waits nor gains from binding."""
    counts, allocators = range(1, space.machine.threads + 1), [None, *space.allocators]
    if framework == "TensorFlow":
        settings = [Setting(*own) for own in itertools.product([*counts, 2 * counts[-1]], counts, allocators)]
    else:
        styles = itertools.product(counts[1:], allocators, (None, "active", "passive"), (None, True))
        settings = [Setting(None, 1, allocator) for allocator in allocators] + [Setting(None, *own) for own in styles]
    return [space.variables(setting) for setting in settings]


def compare(script: str, options: argparse.Namespace) -> dict[str, float]:
    framework = SCRIPTS[script]
    pattern = ["--step-pattern", "^batch"] * (script == "mobilenet-inference")
    tune = [sys.executable, "-m", "opweave", "tune", "--json", "--budget", options.budget, *pattern, "--"]
    tuned = json.loads(subprocess.run([*tune, *command_of(script)], stdout=subprocess.PIPE, check=True).stdout)
    space = Space({"framework": framework}, allowance())
    sweep = every_setting(space, framework)
    advised = {own for name, own in space.starts().items() if "advice" in name and framework == "TensorFlow"}
    advice = list(map(space.variables, advised))
    with ExitStack() as stack:
        (default := Copy(script, {}, stack)).answer()
        swept = [
            gain
            for first in range(0, len(sweep), _AT_ONCE)
            for gain in speedups(script, sweep[first : first + _AT_ONCE], default, _SWEEP_ROUNDS)
        ]
        leaders = [sweep[number] for number in sorted(range(len(sweep)), key=swept.__getitem__)[-_LEADERS:]]
        ours, *others = speedups(script, [tuned["best"]["env"], *leaders, *advice], default, options.rounds)
        default_s = default.turn_s()
    print(
        script, tuned["best"]["setting"], tuned["backend_speedup"], leaders, ours, others, file=sys.stderr, flush=True
    )
    return {
        "trials": len(tuned["trials"]),
        "sweep's trials": len(sweep) + _LEADERS,
        "default ms": default_s * 1e3,
        "claimed": tuned["speedup"],
        "vs default": ours,
        "vs sweep": ours / max(others[:_LEADERS]),
        "vs advice": ours / max(others[_LEADERS:], default=1.0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for framework in dict.fromkeys(SCRIPTS[script] for script in options.scripts):
        rows = {script: compare(script, options) for script in options.scripts if SCRIPTS[script] == framework}
        print_table(rows, means=["vs default", "vs sweep", "vs advice"])


if __name__ == "__main__":
    main()

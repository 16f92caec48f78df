"""Compare `opweave tune` with an exhaustive sweep, on six scripts. Run nothing else meanwhile.

The sweep tries every setting once, and its three best again. Those, the tuner's choice, the default and the published
advice are then timed afresh in interleaved rounds, by the scripts themselves.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import median

from harness import print_table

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
_LEADERS = 3

Variables = dict[str, str]


def command_of(script: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("scripts") / f"{SCRIPTS[script].lower()}_script.py"), script]


def step_s(script: str, variables: Variables, seconds: float) -> float:
    command, environment = [*command_of(script), "--seconds", str(seconds)], os.environ | variables
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()[-1])


def every_setting(space: Space, framework: str) -> list[Variables]:
    counts, allocators = range(1, space.machine.threads + 1), [None, *space.allocators]
    if (
        framework == "TensorFlow"
    ):  # Its threads are not OpenMP's, so more pools and threads than cores are tried instead.
        counts = [*counts, 2 * space.machine.threads]  # type: ignore[assignment]
        settings = itertools.product(counts, counts, allocators)
    else:
        settings = itertools.product([None], counts, allocators, (None, "active", "passive"), (None, True))  # type: ignore[assignment]
    return [space.variables(Setting(*fields)) for fields in settings]


def compare(script: str, options: argparse.Namespace) -> dict[str, float]:
    framework, shuffler = SCRIPTS[script], random.Random(0)
    pattern = ["--step-pattern", "^batch"] * (script == "mobilenet-inference")
    tune = [sys.executable, "-m", "opweave", "tune", "--json", "--budget", options.budget, *pattern, "--"]
    tuned = json.loads(subprocess.run([*tune, *command_of(script)], stdout=subprocess.PIPE, check=True).stdout)
    space = Space({"framework": framework}, allowance())
    sweep = every_setting(space, framework)
    swept = sorted(
        (step_s(script, own, options.seconds), json.dumps(own)) for own in shuffler.sample(sweep, len(sweep))
    )
    best = min(swept[:_LEADERS], key=lambda entry: entry[0] * step_s(script, json.loads(entry[1]), options.seconds))
    arms = {"tuned": tuned["best"]["env"], "sweep": json.loads(best[1]), "default": {}}
    arms |= {name: space.variables(setting) for name, setting in space.starts().items() if framework == "TensorFlow"}
    times_s: dict[str, list[float]] = {json.dumps(own, sort_keys=True): [] for own in arms.values()}
    for _ in range(options.rounds):
        for key in shuffler.sample(list(times_s), len(times_s)):
            times_s[key].append(step_s(script, json.loads(key), options.seconds))
    print(
        script,
        tuned["best"]["setting"],
        tuned["backend_speedup"],
        tuned["notes"],
        swept,
        times_s,
        file=sys.stderr,
        flush=True,
    )
    seconds = {name: median(times_s[json.dumps(own, sort_keys=True)]) for name, own in arms.items()}
    advice_s = min((own_s for name, own_s in seconds.items() if "advice" in name), default=seconds["default"])
    return {
        "trials": len(tuned["trials"]),
        "sweep's trials": len(sweep) + _LEADERS,
        "default ms": seconds["default"] * 1e3,
        "claimed": tuned["speedup"],
        "vs default": seconds["default"] / seconds["tuned"],
        "vs sweep": seconds["sweep"] / seconds["tuned"],
        "vs advice": advice_s / seconds["tuned"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--budget", default="2m")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long a script times itself")
    options = parser.parse_args()
    for framework in dict.fromkeys(SCRIPTS[script] for script in options.scripts):
        rows = {script: compare(script, options) for script in options.scripts if SCRIPTS[script] == framework}
        print_table(rows, means=["vs default", "vs sweep", "vs advice"])


if __name__ == "__main__":
    main()

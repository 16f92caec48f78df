"""Times unchanged scripts from the start of the process to its exit, under `python` and twice under `opweave run`.

It checks the summary's interval against that stopwatch, and that nothing which a script saves mentions opweave. The
scripts need the `bench` extra. `--short` times two that are too short to gain, and `--where` samples eager to find how
much of its time is in PyTorch. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measuring.harness import empty_cache, print_table
from benchmarks.measuring.time_in_torch import shares_of
from benchmarks.speed.whole_jobs import forget_jobs, prepare_as_installed
from opweave.machine.cores import processor

FOLDER = Path(__file__).parents[1] / "workloads" / "unchanged"
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "common")
SHORT = {"a GPT for 3 s": [FOLDER / "plain_gpt.py", "0.03"], "without torch": [FOLDER / "common.py"]}


def run(script: str, scale: float, through_opweave: bool) -> dict[str, Any]:
    launcher = ["-m", "opweave", "run", "--output", "report.json"] if through_opweave else []
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, *launcher, FOLDER / f"{script}.py", str(scale)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        facts = {"seconds": time.perf_counter() - began}
        if done.returncode:
            raise SystemExit(f"{script} failed:\n{done.stderr[-2000:]}")
        saved = [path for found in Path(folder).glob("saved*") for path in (found, *found.rglob("*")) if path.is_file()]
        if not saved or any(b"opweave." in path.read_bytes() for path in saved):
            raise SystemExit(f"{script} saved nothing, or something that needs opweave.")
        report = json.loads(Path(folder, "report.json").read_text()) if through_opweave else {}
    summary = [line for line in done.stderr.splitlines() if line.startswith("opweave:")]
    print(f"{script}: {facts['seconds']:.1f} s", *summary, sep="\n", file=sys.stderr)
    return report | facts | json.loads(done.stdout.splitlines()[-1])


def compare_short(command: list[Any], rounds: int, cache: Path) -> dict[str, float]:
    def seconds(*launcher: str) -> float:
        forget_jobs(cache)
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            subprocess.run([sys.executable, *launcher, *command], cwd=folder, capture_output=True, check=True)
            return time.perf_counter() - began

    pairs = [(seconds(), seconds("-m", "opweave", "run")) for _ in range(rounds)]
    return {"eager s": median(eager for eager, _ in pairs), "lost s": median(ours - eager for eager, ours in pairs)}


def compare(script: str, options: argparse.Namespace, cache: Path) -> dict[str, float]:
    rounds = []
    for _ in range(options.rounds):
        forget_jobs(cache)
        rounds.append([run(script, options.scale, through_opweave) for through_opweave in (True, False, True)])
    first, eager, second = zip(*rounds, strict=True)
    eager_s = median(one["seconds"] for one in eager)
    ours = (*first, *second)
    held = [one["saved_s_interval"][0] <= eager_s - one["seconds"] <= one["saved_s_interval"][1] for one in ours]
    return {
        "eager s": eager_s,
        "first run": eager_s / median(one["seconds"] for one in first),
        "second run": eager_s / median(one["seconds"] for one in second),
        "in the interval": sum(held) / len(held),
        "false gains": sum(one["saved_s_interval"][0] > 0 and one["seconds"] > eager_s for one in ours),
        "loading data": second[0]["loading_s"] / second[0]["seconds"],
        "loss off by": max(abs(one["loss"] / eager[0]["loss"] - 1) for one in ours),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="of each script's length")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--where", action="store_true")
    options, table = parser.parse_args(), {}
    if options.where:
        print_table({name: shares_of([FOLDER / f"{name}.py", str(options.scale)]) for name in options.scripts}, [])
        return
    with empty_cache("OPWEAVE_CACHE") as cache:
        prepare_as_installed()
        if options.short:
            print_table({name: compare_short(job, options.rounds, Path(cache)) for name, job in SHORT.items()}, [])
            return
        for script in options.scripts:
            table[script] = compare(script, options, Path(cache))
            print(script, table[script], file=sys.stderr, flush=True)
    print(processor()[0])
    print_table(table, means=["first run", "second run"])


if __name__ == "__main__":
    main()

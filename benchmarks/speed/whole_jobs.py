"""Times whole jobs from the start of the process to its exit, and checks the report against that stopwatch.

A job takes eager about `--seconds` of training. It runs in eager, through opweave with an empty cache, through opweave
again, and in eager again. One more process times Dynamo alone, with its own `eager` backend.
The executor is built beforehand. Run nothing else meanwhile.
"""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import opweave
from benchmarks.measuring.harness import empty_cache, print_table
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor

JOB = Path(__file__).parents[1] / "workloads" / "scripts" / "job.py"
ROUTES = ("TrainStep", "compile", "backend")


def run_job(model: str, route: str, length: str) -> dict[str, Any]:
    began = time.perf_counter()
    printed = subprocess.run([sys.executable, JOB, model, route, length], check=True, stdout=subprocess.PIPE).stdout
    return {"seconds": time.perf_counter() - began, **json.loads(printed.splitlines()[-1])}


def prepare_as_installed() -> None:
    """A wheel brings the executor, and pip compiles the Python. An editable install has neither."""
    load_executor()
    compileall.compile_dir(Path(opweave.__file__).parent, quiet=1)


def forget_jobs(cache: Path) -> None:
    for folder in cache.iterdir():
        if not folder.name.startswith("executor"):
            shutil.rmtree(folder)


def compare(model: str, route: str, seconds: float, cache: Path) -> list[dict[str, float]]:
    """For the first run and for the second."""
    forget_jobs(cache)
    before = run_job(model, "eager", f"{seconds}s")
    *ours, after = (run_job(model, way, str(len(before["ends_s"]))) for way in (route, route, "eager"))
    eager_s = fmean([before["seconds"], after["seconds"]])
    eager_ends_s = list(map(fmean, zip(before["ends_s"], after["ends_s"], strict=True)))
    traced_ends_s = run_job(model, "dynamo", "1")["ends_s"]
    tracing_s = traced_ends_s[0] - eager_ends_s[0]
    rows = []
    for run in ours:
        if not run["report"]["scheduled_fraction"]:
            raise SystemExit(f"{model} through {route} was not scheduled: {run['report']['ran_eagerly']}")
        saved_s, (low_s, high_s) = eager_s - run["seconds"], run["report"]["saved_s_interval"]
        behind_s = max(own - its for own, its in zip(run["ends_s"], eager_ends_s, strict=True))
        rows.append(
            {
                "eager s": eager_s,
                "speed-up": eager_s / run["seconds"],
                "training's speed-up": eager_ends_s[-1] / run["ends_s"][-1],
                "scheduled": run["report"]["scheduled_fraction"],
                "most behind s": behind_s,
                "over Dynamo's trace": max(behind_s, 1e-3) / tracing_s,
                "saved s": saved_s,
                "low": low_s,
                "high": high_s,
                "in the interval": int(low_s <= saved_s <= high_s),
                "a false gain": int(saved_s < 0 < low_s),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*FAMILIES, *MODELS], default=list(FAMILIES))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES[:1], help="the models take turns at them")
    parser.add_argument("--seconds", type=float, default=10.0)
    options = parser.parse_args()
    tables: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    with empty_cache("OPWEAVE_CACHE") as cache:
        prepare_as_installed()
        for number, model in enumerate(options.models):
            route = options.routes[number % len(options.routes)]
            for table, row in zip(tables, compare(model, route, options.seconds, Path(cache)), strict=True):
                table[f"{model}, {route}"] = row
                print(model, route, row, file=sys.stderr, flush=True)
    for name, table in zip(("first", "second"), tables, strict=True):
        print(f"\n{processor()[0]}; the {name} run.")
        print_table(table, means=["speed-up", "training's speed-up", "over Dynamo's trace"])


if __name__ == "__main__":
    main()

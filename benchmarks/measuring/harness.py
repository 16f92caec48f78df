"""Runs each measurement in a process of its own, with caches that start empty, and prints tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import geometric_mean
from typing import Any

from benchmarks.workloads.models import MODELS

Measurements = dict[str, Callable[..., dict[str, Any]]]
_CHILD_FLAG = "--child"


def serve_if_child(measurements: Measurements) -> None:
    if sys.argv[1:2] == [_CHILD_FLAG]:
        print(json.dumps(measurements[sys.argv[2]](*json.loads(sys.argv[3]))))
        sys.exit()


def in_child(measurement: str, *args: Any) -> dict[str, Any]:
    command = [sys.executable, sys.argv[0], _CHILD_FLAG, measurement, json.dumps(args)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


@contextmanager
def empty_cache(variable: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[variable] = folder
        yield folder


def parse_arguments(
    description: str | None, models: Sequence[str] = tuple(MODELS), **defaults: int | str
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=models, default=list(models))
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def print_table(rows: dict[str, dict[str, float]], means: Sequence[str]) -> None:
    """Markdown, with a last row of geometric means for the columns in `means`."""
    columns = list(next(iter(rows.values())))
    summary = {column: geometric_mean(row[column] for row in rows.values()) for column in means}
    print("\n| model | " + " | ".join(columns) + " |\n|---" + "|---:" * len(columns) + "|")
    for name, row in (rows | {"geometric mean": summary} if summary else rows).items():
        print(f"| {name} | " + " | ".join(_cell(row.get(column)) for column in columns) + " |", flush=True)


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return str(value) if isinstance(value, int) else f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"

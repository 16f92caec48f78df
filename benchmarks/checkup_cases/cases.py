"""Runs cases in processes of their own, within time limits, and keeps their results as they arrive."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from opweave.core.files import write_atomically

_FIGURES_MARK = "figures: "
_SKIPPED_STATUS = 77
_DUMP_S = 2  # For a process that hangs to print its threads' tracebacks.
_LEAST_USEFUL_S = 5


class SkippedError(Exception):
    """This machine cannot run the case."""


@dataclass(frozen=True)
class Case:
    name: str
    limit_s: float
    command: Sequence[str] = field(compare=False)

    @classmethod
    def calling(cls, name: str, limit_s: float, function: str, *arguments: object) -> "Case":
        """`function` is like "module.name", and returns the case's figures."""
        return cls(name, limit_s, [sys.executable, __file__, function, json.dumps(arguments)])


@dataclass(frozen=True)
class Row:
    name: str
    status: str  # passed, skipped, failed, crashed, timed out, or not run.
    seconds: float = 0.0
    figures: dict[str, Any] = field(default_factory=dict)
    reason: str = ""
    output: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status in ("failed", "crashed", "timed out")

    def as_markdown(self) -> str:
        said = [f"{key} {_shown(value)}" for key, value in self.figures.items()]
        text = ("; ".join(said) or self.reason).replace("|", "\\|")
        return f"| {self.name} | {self.status} | {self.seconds:.0f} | {text} |"


def _shown(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._lock = folder, threading.Lock()
        self._rows: list[Row] = []

    @property
    def has_failures(self) -> bool:
        return any(row.is_failure for row in self._rows)

    def add(self, row: Row) -> None:
        with self._lock:
            self._rows.append(row)
            print(row.as_markdown(), flush=True)
            lines = ["| case | status | seconds | figures |", "|---|---|---:|---|", *map(Row.as_markdown, self._rows)]
            for failure in (known for known in self._rows if known.is_failure):
                lines += ["", f"## {failure.name}", "", textwrap.indent(failure.output, "    ")]
            write_atomically(self._folder / "checkup.md", "\n".join([*lines, ""]).encode())
            write_atomically(
                self._folder / "checkup.json", json.dumps(list(map(asdict, self._rows)), indent=1).encode()
            )


def run_part(probe: Case, stages: Sequence[Sequence[Case]], budget_s: float, results: Results) -> None:
    """The cases of a stage run side by side. If the `probe` is skipped, so are all."""
    deadline = time.monotonic() + budget_s - _DUMP_S
    results.add(probed := run_case(probe, probe.limit_s))

    def attend(case: Case) -> None:
        if probed.status == "skipped":
            results.add(Row(case.name, "skipped", reason=probed.reason))
        elif (left_s := deadline - time.monotonic()) < _LEAST_USEFUL_S:
            results.add(Row(case.name, "not run", reason="no time was left; see --only"))
        else:
            results.add(run_case(case, min(case.limit_s, left_s)))

    for stage in filter(None, stages):
        with ThreadPoolExecutor(1 if probed.status == "skipped" else len(stage)) as pool:
            list(pool.map(attend, stage))


def run_case(case: Case, limit_s: float) -> Row:
    began = time.monotonic()
    with tempfile.TemporaryFile() as log:
        status = _status_of(case.command, log, limit_s)
        log.seek(0)
        output = log.read().decode(errors="replace")
    lines, seconds = output.strip().splitlines() or [""], time.monotonic() - began
    marked = [line.removeprefix(_FIGURES_MARK) for line in lines if line.startswith(_FIGURES_MARK)]
    if status is None:
        return Row(case.name, "timed out", seconds, reason=f"its limit was {limit_s:.0f} s", output=output)
    if status < 0:
        return Row(case.name, "crashed", seconds, reason=signal.strsignal(-status) or "", output=output)
    word = {0: "passed", _SKIPPED_STATUS: "skipped"}.get(status, "failed")
    if status == 0 and marked:
        return Row(case.name, word, seconds, json.loads(marked[-1]), output=output)
    return Row(case.name, word, seconds, reason=lines[-1], output=output)


def _status_of(command: Sequence[str], log: Any, limit_s: float) -> int | None:
    """None if it ran out of time. Its children end with it."""
    environment = os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
    )
    try:
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DUMP_S)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def serve(function: str, arguments: str) -> None:
    module, _, name = function.rpartition(".")
    try:
        figures = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    except SkippedError as error:
        print(error)
        sys.exit(_SKIPPED_STATUS)
    print(_FIGURES_MARK + json.dumps(figures))


if __name__ == "__main__":
    # The cases raise that module's SkippedError.
    importlib.import_module("benchmarks.checkup_cases.cases").serve(*sys.argv[1:])

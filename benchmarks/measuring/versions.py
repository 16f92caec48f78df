"""Runs several versions of opweave side by side, each in processes of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opweave.machine.cache import cache_folder

ROOT = Path(__file__).resolve().parents[2]


class Child:
    """Answers each line of input with a line of JSON."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, question: str = "") -> Any:
        print(question, file=self._process.stdin, flush=True)
        return self.answer()

    def answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{' '.join(self._process.args[1:])} ended with status {self._process.wait()}.")
        return json.loads(line)


@contextmanager
def sources_of(version: str | Path) -> Iterator[Path]:
    """The `src` folder of a checkout, or else of a commit of this repository."""
    if (Path(version) / "src" / "opweave").is_dir():
        yield Path(version).resolve() / "src"
        return
    archive = subprocess.run(["git", "archive", version, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"{version} is neither a folder with src/opweave in it nor a commit of {ROOT}.")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield Path(folder).resolve() / "src"


@contextmanager
def child_in(sources: Path, script: str, *arguments: str) -> Iterator[Child]:
    """Runs `script --serve ARGUMENTS` with no stored plans. Executors are the user's, so each is built only once."""
    with tempfile.TemporaryDirectory() as cache:
        Path(cache, "executor").symlink_to(cache_folder("executor").resolve())
        variables = os.environ | {"PYTHONPATH": str(sources), "OPWEAVE_CACHE": cache}
        command, pipe = [sys.executable, script, "--serve", *arguments], subprocess.PIPE
        with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as process:
            yield Child(process)

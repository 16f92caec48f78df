"""Runs this checkout and an earlier commit side by side, each in processes of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Version(NamedTuple):
    sources: Path
    cache: Path


class Child:
    """Answers each line of input with a line of JSON."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, question: str = "") -> Any:
        print(question, file=self._process.stdin, flush=True)
        return self.answer()

    def answer(self) -> Any:
        return json.loads(self._process.stdout.readline())


@contextmanager
def two_versions(commit: str) -> Iterator[tuple[Version, Version]]:
    """That commit, and this checkout."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        yield Version(scratch / "src", scratch / "earlier"), Version(ROOT / "src", scratch / "now")


@contextmanager
def child_in(version: Version, script: str, *arguments: str) -> Iterator[Child]:
    """Runs `script --serve ARGUMENTS`, with no verdicts in its cache."""
    shutil.rmtree(version.cache / "plans", ignore_errors=True)
    variables = os.environ | {"PYTHONPATH": str(version.sources), "OPWEAVE_CACHE": str(version.cache)}
    command = [sys.executable, script, "--serve", *arguments]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Child(process)

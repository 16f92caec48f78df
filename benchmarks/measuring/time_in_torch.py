"""Samples a script with py-spy, and tells how much of its main thread's time is spent in PyTorch."""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_SAMPLES_PER_S = 20
_NATIVE_PARTS = ("libtorch", "libc10", "libgomp")


def kind_of(frames: Sequence[str]) -> str:
    """They are outermost first, as `function (file:line)`."""
    if any("importlib._bootstrap" in frame for frame in frames):
        return "importing"
    innermost = max((place for place, frame in enumerate(frames) if ".py:" in frame), default=0)
    is_native = any(part in frame for frame in frames[innermost:] for part in _NATIVE_PARTS)
    return "in PyTorch" if is_native or "/site-packages/torch/" in frames[innermost] else "elsewhere"


def shares_of(command: Sequence[str | Path]) -> dict[str, float]:
    sampler = [
        Path(sys.executable).with_name("py-spy"),
        "record",
        "--native",
        "--idle",
        "--threads",
        "--full-filenames",
    ]
    sampler += ["--rate", str(_SAMPLES_PER_S), "--format", "raw", "--output", "stacks.txt", "--"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*sampler, sys.executable, *command], cwd=folder, capture_output=True
        )  # It may fail at the exit.
        lines = Path(folder, "stacks.txt").read_text().splitlines()
    samples = Counter(dict.fromkeys(("importing", "in PyTorch", "elsewhere"), 0))
    for stack, _, count in (line.rpartition(" ") for line in lines):
        if f"<module> ({command[0]}:" in stack:
            samples[kind_of(stack.split(";"))] += int(count)
    return {kind: count / samples.total() for kind, count in samples.items()}

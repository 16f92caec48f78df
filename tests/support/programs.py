"""Runs short programs in a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = "import torch, opweave\nfrom twins import *\n"


def start(code, **environment):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Returns what it printed on standard output and error."""
    try:
        output, errors = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


def run(code, **environment):
    return finish(start(code, **environment))

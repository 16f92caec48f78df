"""Runs short programs in a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from manual import ROOT

PRELUDE = "import torch, opweave\nfrom twins import *\n"


def start(code, prefix=(), **environment):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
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


def opweave_build(*flags, status=0, **variables):
    """Returns what it printed: its error, if `status` is not 0."""
    command = [sys.executable, "-m", "opweave", "build", *flags]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=150)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def assert_kernels_are_right(*more_tests, **variables):
    assert_tests_pass("tests/rewrites/test_kernels.py", *more_tests, **variables)


def assert_tests_pass(*tests, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]

"""The kernels' arithmetic on aarch64 under qemu, against this machine's, which the other tests hold to PyTorch's."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opweave.runtime.cpu.sources import KERNEL_FLAGS, KERNEL_SOURCES

SAMPLES = Path(__file__).parent / "native/kernel_samples.cpp"
WITHOUT_OWN_RESULTS = {"pack_matrix", "multiply_with", "are_groups_narrow", "run_loop_part", "finish_totals"}


def build(compiler, processor_flag, folder):
    folder.mkdir()
    common = [compiler, "-std=c++20", "-DNDEBUG", processor_flag, f"-I{KERNEL_SOURCES.parent}"]
    for source, flags in (KERNEL_FLAGS | {SAMPLES: ["-ffp-contract=off"]}).items():
        subprocess.run([*common, *flags, "-c", source], cwd=folder, check=True, timeout=300)
    subprocess.run([*common, "-fopenmp", *folder.glob("*.o"), "-o", folder / "samples"], check=True, timeout=60)
    return folder / "samples"


def results_of(*command, threads):
    printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": threads}, text=True, timeout=300)
    return [(name, np.array(values, dtype=float)) for name, *values in map(str.split, printed.splitlines())]


@pytest.mark.timeout(900)
def test_every_kernel_gives_this_machines_results(tmp_path):
    expected = results_of(build("g++", "-march=native", tmp_path / "here"), threads="1")
    headers = "".join((KERNEL_SOURCES / f"math/{name}.h").read_text() for name in ("kernels", "any_precision"))
    declared = set(re.findall(r"^(?:void|bool) (\w+)\(", headers, re.MULTILINE))
    assert {name for name, _ in expected} == declared - WITHOUT_OWN_RESULTS

    program = build("aarch64-linux-gnu-g++", "-march=armv8-a", tmp_path / "aarch64")
    for threads in ("1", "3"):
        actual = results_of("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, threads=threads)
        for (name, wanted), (_, values) in zip(expected, actual, strict=True):
            scale = max(np.abs(wanted).max(), 1)  # Relative to the largest value, since sums cancel.
            np.testing.assert_allclose(values, wanted, rtol=0, atol=2e-5 * scale, equal_nan=False, err_msg=name)

"""Finds a C++ compiler, and turns the executor's sources into libraries."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from opweave.core.errors import OpweaveError
from opweave.machine.libraries import save_library
from opweave.runtime.cpu.sources import EXECUTOR_FLAGS, KERNEL_FLAGS, KERNEL_SOURCES, TORCH_LIBRARIES

_TIMEOUT_S = 600


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler was found"
    raise OpweaveError(f"{missing}. Install g++ (apt install g++, or dnf install gcc-c++), or set CXX")


def toolchain_key(compiler: Sequence[str]) -> str:
    """The compiler, and the C and C++ runtimes of this process, which a conda environment has its own of."""
    version = subprocess.run([*compiler, "--version"], capture_output=True, timeout=_TIMEOUT_S).stdout
    mapped = {Path(region.path).name for region in psutil.Process().memory_maps()}
    runtimes = sorted(name for name in mapped if name.startswith(("libstdc++", "libc++")))
    return hashlib.sha256(repr((compiler, version, runtimes, platform.libc_ver())).encode()).hexdigest()[:12]


def compile_libraries(compiler: Sequence[str], libraries: Mapping[Path, str]) -> None:
    """Each library has a flag that names its kernels' processor. The rest is compiled once for all of them."""
    common = [*compiler, "-std=c++20", "-fPIC", "-pthread", "-DNDEBUG"]
    compiling = [*common, *_torch_header_flags(), f"-I{KERNEL_SOURCES.parent}", "-c"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_object(source: Path, flags: list[str], name: str) -> str:
            target = f"{folder}/{name}-{source.stem}.o"
            _run([*compiling, *flags, str(source), "-o", target])
            return target

        # The slowest comes first, and gets a core to itself.
        shared = [pool.submit(compile_object, source, flags, "shared") for source, flags in EXECUTOR_FLAGS.items()]
        kernels = {
            library: [
                pool.submit(compile_object, source, [*flags, processor_flag], library.stem)
                for source, flags in KERNEL_FLAGS.items()
            ]
            for library, processor_flag in libraries.items()
        }
        for library, own in kernels.items():
            linked = Path(folder) / library.name
            objects = [job.result() for job in (*shared, *own)]
            _run([*common, "-shared", *objects, f"-L{TORCH_LIBRARIES}", "-lc10", "-ltorch_cpu", "-o", str(linked)])
            save_library(library, linked.read_bytes())


def _torch_header_flags() -> list[str]:
    from torch.utils.cpp_extension import include_paths  # It imports setuptools, which is slow.

    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    for folder in include_paths():  # Conda keeps them outside the package.
        flags += ["-isystem", folder]
    return flags


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise OpweaveError(f"{command[0]} did not build the executor within {_TIMEOUT_S} s") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else "no output")
        raise OpweaveError(f"{command[0]} could not build the executor ({cause}). Install g++ 11 or later, or set CXX")

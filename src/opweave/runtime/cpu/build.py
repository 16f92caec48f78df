"""Builds the C++ executor on first use, caches it, and loads it."""

import contextlib
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from opweave import kernels
from opweave.capture import operators
from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically
from opweave.core.version import VERSION
from opweave.machine.cache import cache_folder, cached_files
from opweave.machine.cores import processor
from opweave.machine.forks import forks_wait

EXECUTOR_SOURCES = Path(__file__).parent / "native"
KERNEL_SOURCES = Path(kernels.__file__).parent
_TORCH = Path(torch.__file__).parent
_NATIVE_ARCH = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
# Only the kernels have loops that are worth a long optimisation.
_OPTIMISED = ["-O2", _NATIVE_ARCH, "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FLAGS_BY_SOURCE = {  # Slowest first: it gets a core to itself.
    EXECUTOR_SOURCES / "executor.cpp": ["-O1"],
    KERNEL_SOURCES / "math.cpp": [*_OPTIMISED, "-ffp-contract=fast", "-ftree-vectorize", "-fvisibility=hidden"],
    KERNEL_SOURCES / "update.cpp": [*_OPTIMISED, "-ffp-contract=off"],
}
_BUILD_TIMEOUT_S = 600

_outcome: list[str | None] = []  # Written under `forks_wait`. Empty until tried; then why it failed, or None.


def executor_problem() -> str | None:
    """Load the executor, once per process. Returns why it cannot be had, or None."""
    if _outcome:  # Without waiting for another thread's tracing.
        return _outcome[0]
    with forks_wait:
        if not _outcome:
            try:
                load_executor()
                _outcome.append(None)
            except (OpweaveError, OSError) as error:
                _outcome.append(str(error))
        return _outcome[0]


def is_executor_loaded() -> bool:
    return hasattr(torch.ops.opweave, "trim")


def build_name() -> str:
    """Changes with opweave's version, torch's, the executor's source, and the toolchain that built the loaded one."""
    libraries = sorted(Path(path).name for path in torch.ops.loaded_libraries if Path(path).parent.name == "executor")
    return " ".join([VERSION, torch.__version__, *libraries])


def load_executor() -> None:
    """From the cache, or else after building it. Without a compiler, one that any toolchain built will do."""
    operators.declare()
    try:
        compiler = _find_compiler()
    except OpweaveError:
        if _load_cached(f"{_source_key()}-*.so"):
            return
        raise
    name = f"{_source_key()}-{_toolchain_key(compiler)}.so"
    if _load_cached(name):
        return
    library = cache_folder("executor") / name
    with FileLock(library.with_suffix(".lock")):
        if not _load_cached(name):  # Another process may have built it meanwhile.
            _build(compiler, library)
            torch.ops.load_library(str(library))


def _load_cached(pattern: str) -> bool:
    for library in filter(_is_intact, cached_files("executor", pattern)):
        with contextlib.suppress(OSError):
            torch.ops.load_library(str(library))
            return True
    return False


def _toolchain_key(compiler: list[str]) -> str:
    """The compiler, and the C and C++ runtimes of this process, which a conda environment has its own of."""
    version = subprocess.run([*compiler, "--version"], capture_output=True, timeout=_BUILD_TIMEOUT_S).stdout
    mapped = {Path(region.path).name for region in psutil.Process().memory_maps()}
    runtimes = sorted(name for name in mapped if name.startswith(("libstdc++", "libc++")))
    return hashlib.sha256(repr((compiler, version, runtimes, platform.libc_ver())).encode()).hexdigest()[:12]


def native_sources() -> list[Path]:
    folders = EXECUTOR_SOURCES, KERNEL_SOURCES
    return sorted(path for folder in folders for pattern in ("*.cpp", "*.h") for path in folder.rglob(pattern))


def _source_key() -> str:
    flags = list(_FLAGS_BY_SOURCE.values())
    digest = hashlib.sha256(repr((torch.__version__, torch.version.git_version, processor(), flags)).encode())
    for source in native_sources():
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_intact(library: Path) -> bool:
    """Loading a truncated library would crash the process, so it is checked first."""
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler was found"
    raise OpweaveError(f"{missing}. Install g++ (apt install g++, or dnf install gcc-c++), or set CXX")


def _build(compiler: list[str], library: Path) -> None:
    print("opweave: building the native executor, once for this machine ...", end="", file=sys.stderr, flush=True)
    began = time.perf_counter()
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    common = [*compiler, "-std=c++20", "-fPIC", "-pthread", "-DNDEBUG", abi, "-isystem", str(_TORCH / "include")]
    ending = " failed"
    try:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [f"{folder}/{source.name}.o" for source in _FLAGS_BY_SOURCE]
            commands = [
                [*common, *flags, f"-I{KERNEL_SOURCES.parent}", "-c", str(source), "-o", target]
                for (source, flags), target in zip(_FLAGS_BY_SOURCE.items(), objects, strict=True)
            ]
            list(pool.map(_run, commands))
            linked = Path(folder) / "executor.so"
            _run([*common, "-shared", *objects, f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-o", str(linked)])
            write_atomically(library, linked.read_bytes())
            write_atomically(library.with_suffix(".sha256"), _checksum(linked))
        ending = f" done in {time.perf_counter() - began:.0f} s"
    finally:
        print(ending, file=sys.stderr, flush=True)


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_BUILD_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise OpweaveError(f"{command[0]} did not build the executor within {_BUILD_TIMEOUT_S} s") from error
    if result.returncode:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else "no output")
        raise OpweaveError(f"{command[0]} could not build the executor ({cause}). Install g++ 11 or later, or set CXX")

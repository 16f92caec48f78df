"""Loads the C++ executor: from the wheel, or else from the cache, or else after building it into the cache."""

import contextlib
import platform
import shlex
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock

from opweave.capture import operators
from opweave.core.errors import OpweaveError
from opweave.core.version import VERSION
from opweave.kernels.loops import operator as loop_operator
from opweave.machine.cache import cache_folder, cached_files
from opweave.machine.cores import processor
from opweave.machine.forks import forks_wait
from opweave.machine.libraries import load_library
from opweave.runtime.cpu.compiler import compile_libraries, find_compiler, toolchain_key
from opweave.runtime.cpu.prebuilt import find_prebuilt
from opweave.runtime.cpu.sources import source_key

CACHE_NAME = "executor"
_NATIVE_ARCH = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


@dataclass(frozen=True)
class LoadedLibrary:
    path: Path
    origin: str
    wheel_problem: str | None = None  # Why the wheel's library was passed over.


# Both are written under `forks_wait`.
_loaded: list[LoadedLibrary] = []  # A second library would register its operators twice.
_outcome: list[str | None] = []  # Empty until tried; then why it failed, or None.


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
    return " ".join([VERSION, torch.__version__, *(library.path.name for library in _loaded)])


def load_executor() -> LoadedLibrary:
    if sys.platform != "linux":
        raise OpweaveError("the native executor runs only on Linux")
    with forks_wait:
        if not _loaded:
            operators.declare()
            loop_operator.implement()
            _loaded.append(_load_best())
        return _loaded[0]


def _load_best() -> LoadedLibrary:
    try:
        prebuilt = _load_prebuilt()
    except (OpweaveError, OSError) as problem:
        try:
            return replace(_load_or_build(), wheel_problem=str(problem))
        except OpweaveError as error:
            raise OpweaveError(f"the wheel's executor cannot be used ({problem}), and {error}") from error
    return prebuilt or _load_or_build()


def _load_prebuilt() -> LoadedLibrary | None:
    if not (found := find_prebuilt()):
        return None
    library, instruction_set = found
    load_library(library)
    return LoadedLibrary(library, f"from the wheel, for {instruction_set.name}")


def _load_or_build() -> LoadedLibrary:
    """Without a compiler, one that any toolchain built will do."""
    key = source_key(processor())
    try:
        compiler = find_compiler()
    except OpweaveError:
        if cached := _load_cached(f"{key}-*.so"):
            return cached
        raise
    name = f"{key}-{toolchain_key(compiler)}.so"
    if cached := _load_cached(name):
        return cached
    library = cache_folder(CACHE_NAME) / name
    with FileLock(library.with_suffix(".lock")):
        if cached := _load_cached(name):  # Another process may have built it meanwhile.
            return cached
        _build(compiler, library)
        load_library(library)
    return LoadedLibrary(library, f"built now by {shlex.join(compiler)}, for this processor")


def _load_cached(pattern: str) -> LoadedLibrary | None:
    for library in cached_files(CACHE_NAME, pattern):
        with contextlib.suppress(OSError):
            load_library(library)
            return LoadedLibrary(library, "from the cache, for this processor")
    return None


def _build(compiler: list[str], library: Path) -> None:
    print("opweave: building the native executor, once for this machine ...", end="", file=sys.stderr, flush=True)
    began = time.perf_counter()
    ending = " failed"
    try:
        compile_libraries(compiler, {library: _NATIVE_ARCH})
        ending = f" done in {time.perf_counter() - began:.0f} s"
    finally:
        print(ending, file=sys.stderr, flush=True)

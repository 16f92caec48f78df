"""What a library of the executor is made from: our sources, their flags, and one build of torch."""

import hashlib
from functools import cache
from pathlib import Path

import torch

from opweave import kernels

EXECUTOR_SOURCES = Path(__file__).parent / "native"
KERNEL_SOURCES = Path(kernels.__file__).parent
TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"
# Only the kernels have loops that are worth a long optimisation, or the processor's own instructions.
_OPTIMISED = ["-O2", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_FOR_PRODUCTS = [*_OPTIMISED, "-ffp-contract=fast", "-ftree-vectorize", "-fvisibility=hidden"]
EXECUTOR_FLAGS = {EXECUTOR_SOURCES / "executor.cpp": ["-O1"]}
KERNEL_FLAGS = {
    KERNEL_SOURCES / "math.cpp": _FOR_PRODUCTS,
    KERNEL_SOURCES / "math_float64.cpp": _FOR_PRODUCTS,
    KERNEL_SOURCES / "update.cpp": [*_OPTIMISED, "-ffp-contract=off"],
}


def native_sources() -> list[Path]:
    folders = EXECUTOR_SOURCES, KERNEL_SOURCES
    return sorted(path for folder in folders for pattern in ("*.cpp", "*.h") for path in folder.rglob(pattern))


def source_key(target: object) -> str:
    """Changes with the sources, their flags, the build of torch, and `target`, which describes the processor."""
    flags = [*EXECUTOR_FLAGS.values(), *KERNEL_FLAGS.values()]
    digest = hashlib.sha256(repr((torch_build(), target, flags)).encode())
    for source in native_sources():
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


@cache
def torch_build() -> str:
    """Builds of one version differ in their ABI, so the libraries count too. The larger would take too long to read."""
    digest = hashlib.sha256((TORCH_LIBRARIES / "libc10.so").read_bytes())
    digest.update(repr((torch.version.git_version, (TORCH_LIBRARIES / "libtorch_cpu.so").stat().st_size)).encode())
    return f"{torch.__version__} (build {digest.hexdigest()[:12]})"

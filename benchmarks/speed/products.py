"""Races our matrix product against MKL, oneDNN, and the micro-kernels of torch's `brgemm` and of libxsmm.

The shapes are the costliest of each model, and some thin ones. A micro-kernel runs inside our packing: libxsmm's at
the best of several widths. `--libxsmm` names the folder with version 2's `include` and `lib`.
Run nothing else meanwhile.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measuring.arms import interleave
from benchmarks.measuring.harness import print_table
from benchmarks.workloads.families import FAMILIES
from benchmarks.workloads.models import MODELS
from opweave.machine.cores import processor
from opweave.runtime.cpu.build import load_executor
from opweave.runtime.cpu.compiler import find_compiler
from opweave.runtime.cpu.executor import in_recycled_memory
from opweave.runtime.cpu.sources import KERNEL_SOURCES, TORCH_LIBRARIES

_MODELS = ("mlp", "ncf", "lstm", "bert", "gpt2", "llama", "vit", "gin", "lora")
_SHAPES_OF_A_MODEL, _WIDTHS = 3, (16, 24, 32, 48, 64)
_PRECISIONS = {"float32": torch.float32, "float64": torch.float64, "bf16": torch.bfloat16}


class Shape(NamedTuple):
    rows: int
    depth: int
    columns: int
    left_is_transposed: bool
    right_is_transposed: bool

    def __str__(self) -> str:
        left, right = ("'" * flag for flag in self[3:])
        return f"({self.rows} x {self.depth}){left} ({self.depth} x {self.columns}){right}"

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.depth * self.columns

    def operands(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        for sizes, is_transposed in zip((self[:2], self[1:3]), self[3:], strict=True):
            matrix = torch.randn(sizes).to(dtype)
            yield matrix.T.contiguous().T if is_transposed else matrix


_THIN = [Shape(512, 8, 704, False, True), Shape(8, 512, 704, True, False), Shape(8, 1024, 1024, False, True)]


class _Products(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[Shape] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            left, right = args[-2:]
            shape = Shape(*left.shape, right.shape[1], left.stride(1) != 1, right.stride(1) != 1)
            self.operations[shape] += shape.operations
        return op(*args, **(kwargs or {}))


def costliest_shapes(name: str) -> list[Shape]:
    workload = (MODELS | FAMILIES)[name]()
    with _Products() as products:
        workload.loss_fn(workload.model, *workload.make_batch()).backward()
    return [shape for shape, _ in products.operations.most_common(_SHAPES_OF_A_MODEL)]


def libxsmm_product(prefix: Path, folder: Path) -> Any:
    source, library = Path(__file__).with_name("libxsmm_product.cpp"), folder / "libxsmm_product.so"
    flags = ["-std=c++20", "-O2", "-march=native", "-shared", "-fPIC", f"-I{KERNEL_SOURCES}", f"-I{prefix}/include"]
    libraries = [f"{prefix}/lib/libxsmm.so", f"-Wl,-rpath,{prefix}/lib", f"-L{TORCH_LIBRARIES}", "-l:libgomp.so.1"]
    subprocess.run([*find_compiler(), *flags, str(source), *libraries, "-o", str(library)], check=True)
    return ctypes.CDLL(str(library)).with_libxsmm


def through(kernel: Any, width: int, left: torch.Tensor, right: torch.Tensor) -> Callable[[], torch.Tensor]:
    result = torch.empty(left.shape[0], right.shape[1])
    matrices = [(ctypes.c_int64 * 5)(item.data_ptr(), *item.shape, *item.stride()) for item in (left, right, result)]

    def call() -> torch.Tensor:
        kernel(*matrices, ctypes.c_int64(width))
        return result

    return call


@dataclass
class _Call:
    product: Callable[[], torch.Tensor]

    def timed_step_s(self) -> float:
        began = time.perf_counter()
        self.product()
        return time.perf_counter() - began


def race(shape: Shape, dtype: torch.dtype, libxsmm: Any, rounds: int) -> dict[str, float]:
    """Our rate, and the others' speeds over ours."""
    left, right = shape.operands(dtype)
    products: dict[tuple[str, int], Callable[[], torch.Tensor]] = {
        ("ours", 0): partial(torch.ops.opweave.matmul.default, left, right),
        ("PyTorch" if dtype is torch.bfloat16 else "MKL", 0): partial(torch.ops.aten.mm.default, left, right),
    }
    if dtype is torch.float32:
        products["oneDNN", 0] = partial(torch.ops.mkldnn._linear_pointwise.default, left, right.T, None, "none", [], "")
        products["brgemm", 0] = partial(torch.ops.opweave.onednn_matmul.default, left, right)
        products |= {("libxsmm", width): through(libxsmm, width, left, right) for width in (_WIDTHS if libxsmm else ())}
    exact = left.double() @ right.double()
    for name, product in products.items():
        if (product() - exact).norm() > 50 * torch.finfo(dtype).eps * exact.norm():
            raise SystemExit(f"{name} gives a wrong result for {shape}.")
    seconds = interleave({name: _Call(product) for name, product in products.items()}, rounds, visit_s=0.004)
    best_s = {name: min(own for (other, _), own in seconds.items() if other == name) for name, _ in products}
    ours_s = best_s.pop("ours")
    return {"our GFLOP/s": shape.operations / ours_s / 1e9} | {name: ours_s / own for name, own in best_s.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libxsmm", type=Path)
    parser.add_argument("--precision", choices=list(_PRECISIONS), default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    load_executor()
    shapes = dict.fromkeys([*(shape for name in _MODELS for shape in costliest_shapes(name)), *_THIN])
    dtype = _PRECISIONS[options.precision]
    with tempfile.TemporaryDirectory() as folder, in_recycled_memory():
        libxsmm = options.libxsmm and libxsmm_product(options.libxsmm, Path(folder))
        rows = {str(shape): race(shape, dtype, libxsmm, options.rounds) for shape in shapes}
    print(f"{processor()[0]}, {options.precision}. Above 1, the other is faster than ours.")
    print_table(rows, means=list(next(iter(rows.values()))))


if __name__ == "__main__":
    main()

"""Generated code against NumPy's functions, for each width of vector, and its cache."""

import math
import platform

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest
import torch

from opweave.kernels.loops import machine_code
from opweave.kernels.loops.machine_code import Loader, Processor, loader
from opweave.runtime.cpu.build import load_executor

OLDER = {"sse2": ("x86-64", "+sse2"), "avx2": ("haswell", "+avx2,+fma")}
EXACT = {"exp": np.exp, "tanh": np.tanh, "log": np.log, "sin": np.sin, "expm1": np.expm1, "sqrt": np.sqrt}
SOFTMAX = (
    "v0 = load.f32 0 dense; v1 = row_max.f32 v0; v2 = subtract.f32 v0 v1; v3 = exp.f32 v2; v4 = row_sum.f64 v3; "
    "v5 = convert.f32 v4; v6 = divide.f32 v3 v5; v7 = store.f32 v6 1 dense"
)


@pytest.fixture(scope="module", params=["native", *OLDER])
def some_loader(request):
    load_executor()
    native = loader()
    if request.param == "native":
        return native
    triple, _, features = native.processor.description
    if platform.machine() != "x86_64" or f"+{request.param}" not in features.split(","):
        pytest.skip(f"this processor has no {request.param}")
    return Loader(Processor(triple, *OLDER[request.param]))


def applied(some_loader, code, x):
    """Row by row, with a gap after each that must stay as it is."""
    rows, columns = x.shape
    result = torch.full((rows, columns + 3), 7, dtype=x.dtype)
    header = some_loader.header_of(code)
    torch.ops.opweave.call_loop([x], [result], header, x.shape, [columns, columns + 3, 1, 1], [], [], "")
    assert (result[:, columns:] == 7).all()
    return result[:, :columns]


@pytest.mark.parametrize(("kind", "dtype"), [("f32", torch.float32), ("f64", torch.float64)])
@pytest.mark.parametrize("name", EXACT)
def test_functions_are_within_four_units_in_the_last_place(some_loader, name, kind, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.cat([torch.logspace(-30, 3, 5001, dtype=dtype), torch.linspace(0, 750, 5000, dtype=dtype)])
    sizes = torch.cat([sizes, torch.tensor([math.inf, math.nan, limits.max, limits.tiny], dtype=dtype)])
    x = torch.stack([sizes, -sizes])
    code = f"v0 = load.{kind} 0 dense; v1 = {name}.{kind} v0; v2 = store.{kind} v1 1 dense"
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(EXACT[name](x.numpy().astype(np.longdouble)).astype(x.numpy().dtype))
    found = applied(some_loader, code, x)
    torch.testing.assert_close(found, expected, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("columns", [1, 3, 4, 8, 15, 16, 17, 100])
def test_rows_of_any_length(some_loader, columns):
    x = torch.randn(5, columns) - 200
    torch.testing.assert_close(applied(some_loader, SOFTMAX, x), x.softmax(-1))


def test_bf16_is_rounded_as_torch_rounds_it(some_loader):
    x = (torch.arange(1 << 17) << 15).to(torch.int32).view(torch.float32)[None]  # Every value, and every tie.
    code = "v0 = load.f32 0 dense; v1 = convert.bf16 v0; v2 = convert.f32 v1; v3 = store.f32 v2 1 dense"
    torch.testing.assert_close(applied(some_loader, code, x), x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_it_compiles_for_aarch64():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        processor = Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
    except RuntimeError:
        pytest.skip("this build of llvmlite has only its own target")
    assert processor.object_code("softmax", SOFTMAX).startswith(b"\x7fELF")


def test_code_comes_from_the_cache_unless_it_is_damaged(monkeypatch, tmp_path):
    load_executor()
    monkeypatch.setenv("OPWEAVE_CACHE", str(tmp_path))
    compiled, real = [], Processor.object_code
    monkeypatch.setattr(Processor, "object_code", lambda *args: compiled.append(args) or real(*args))
    x = torch.randn(3, 5)

    def check_in_a_new_run():
        torch.testing.assert_close(applied(Loader(loader().processor), SOFTMAX, x), x.softmax(-1))

    check_in_a_new_run()
    check_in_a_new_run()
    assert len(compiled) == 1
    (stored,) = (tmp_path / machine_code._FOLDER).iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    check_in_a_new_run()
    assert len(compiled) == 2


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux has an executor")
def test_the_compilers_code_does_not_stay_in_memory(monkeypatch, tmp_path):
    load_executor()
    monkeypatch.setenv("OPWEAVE_CACHE", str(tmp_path))
    Loader(loader().processor).header_of(SOFTMAX)
    own = [item.rss for item in psutil.Process().memory_maps() if "libllvmlite" in item.path]
    assert 0 < sum(own) < 8 << 20

"""The wheel of `make wheel`, installed outside the checkout, with an empty cache and no compiler on the path."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from manual import ROOT
from programs import assert_kernels_are_right, opweave_build, run

from opweave import OpweaveError
from opweave.machine.cores import processor
from opweave.runtime.cpu import prebuilt, sources

CAPABILITY = torch.backends.cpu.get_cpu_capability()
LIBRARIES = "opweave/runtime/cpu/lib"
pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64" or "AVX" not in CAPABILITY, reason="the wheel needs AVX2"),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    dist, site = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("site")
    make = ["make", "wheel", f"BIN={Path(sys.executable).parent}", "READY=", f"DIST={dist}"]
    subprocess.run(make, cwd=ROOT, check=True, timeout=500)
    (wheel,) = dist.glob("*-py3-none-linux_x86_64.whl")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run(install, check=True, timeout=90)
    return site


@pytest.fixture
def users_machine(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"PYTHONPATH": str(installed), "PATH": str(tmp_path), "CXX": "", "OPWEAVE_CACHE": str(tmp_path / "cache")}


@pytest.fixture
def copied(installed, users_machine, tmp_path):
    """An installation that the test may spoil."""
    users_machine["PYTHONPATH"] = str(copy := shutil.copytree(installed, tmp_path / "site"))
    return copy


@pytest.fixture
def find_prebuilt(installed, monkeypatch):
    monkeypatch.setattr(prebuilt, "PREBUILT_FOLDER", installed / LIBRARIES)
    return prebuilt.find_prebuilt


def test_a_strict_step_runs_on_the_wheels_executor(installed, users_machine, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", users_machine.pop("PYTHONPATH"))
    program = """
        twins = Twins(small_network().float(), tolerance={"rtol": 1e-3, "atol": 1e-4}, strict=True)
        print(twins.train(12, lambda: (torch.randn(5, 6), torch.randint(3, (5,)))).scheduled_fraction)
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "/opweave/" in line})
    """
    output, errors = run(program, **users_machine)
    (library,) = (installed / LIBRARIES).glob(f"*-{CAPABILITY.lower()}.so")
    assert (output, errors) == (f"1.0\n{library}\n", "")


def test_the_avx2_kernels_are_right(users_machine):
    forced = users_machine | {"ATEN_CPU_CAPABILITY": "avx2"}
    assert json.loads(opweave_build("--json", **forced))["executor"] == "from the wheel, for AVX2"
    assert_kernels_are_right(**forced)


def test_only_the_avx512_library_has_its_instructions(installed):
    for name, has_them in (("avx2", False), ("avx512", True)):
        (library,) = (installed / LIBRARIES).glob(f"*-{name}.so")
        code = subprocess.check_output(["objdump", "--disassemble", library], text=True, timeout=60)
        assert ("%zmm" in code, "%k1" in code, "%ymm" in code) == (has_them, has_them, True)


def test_a_processor_gets_only_what_it_has_whatever_torch_is_told(find_prebuilt, monkeypatch):
    def chosen_without(*missing):
        features = {*processor()[1].split(), "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"} - {*missing}
        monkeypatch.setattr(prebuilt, "processor", lambda: ("another", " ".join(features)))
        return find_prebuilt()[1].name

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert [chosen_without(), chosen_without("avx512vl")] == ["AVX512", "AVX2"]
    with pytest.raises(OpweaveError, match="this processor lacks fma"):
        chosen_without("fma")


def test_another_build_of_the_same_torch_version_gets_nothing(find_prebuilt, monkeypatch, tmp_path):
    (tmp_path / "libc10.so").write_bytes(b"built elsewhere")
    (tmp_path / "libtorch_cpu.so").symlink_to(sources.TORCH_LIBRARIES / "libtorch_cpu.so")
    monkeypatch.setattr(sources, "TORCH_LIBRARIES", tmp_path)
    monkeypatch.setattr(prebuilt, "torch_build", sources.torch_build.__wrapped__)
    with pytest.raises(OpweaveError, match=r"it is for torch .*, and this is"):
        find_prebuilt()


def test_edited_sources_get_nothing(copied, users_machine):
    with open(copied / "opweave/kernels/math/simd.h", "a") as header:
        header.write("// Edited.\n")
    error = opweave_build(status=2, **users_machine)
    assert "other C++ sources" in error and "Install g++" in error


def test_a_damaged_library_gives_way_to_one_built_here(copied, users_machine):
    for library in (copied / LIBRARIES).glob("*.so"):
        library.write_bytes(library.read_bytes()[:5000])
    printed = opweave_build(**users_machine | {"OPWEAVE_CACHE": os.environ["OPWEAVE_CACHE"]})
    assert "from the cache" in printed and "is damaged" in printed


def test_no_wheel_is_built_for_this_processor_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "g++ -march=native")
    with pytest.raises(OpweaveError, match="Take -march=native out of CXX"):
        prebuilt.prebuild(tmp_path)

import hashlib
import json
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from programs import assert_kernels_are_right, assert_tests_pass, finish, opweave_build, run, start

TRAIN = "print(Twins(small_network(), strict=False).train(4).scheduled_fraction)"


def test_a_damaged_executor_is_rebuilt_once_by_processes_that_start_together(cache, tmp_path):
    library = copy_of(cache, tmp_path)
    library.write_bytes(library.read_bytes()[:5000])
    results = [finish(process) for process in [start(TRAIN, OPWEAVE_CACHE=str(tmp_path)) for _ in range(3)]]
    assert [output for output, _ in results] == ["1.0\n"] * 3
    assert sum(errors.count("building the native executor") for _, errors in results) == 1


def test_without_a_compiler_training_goes_on_with_one_warning(tmp_path):
    output, errors = run(TRAIN, OPWEAVE_CACHE=str(tmp_path), PATH=str(tmp_path), CXX="")
    assert output == "0.0\n"
    assert errors.count("OpweaveWarning: ") == 1
    assert "Install g++" in errors


def test_a_failing_compiler_is_named(tmp_path):
    output, errors = run(TRAIN, OPWEAVE_CACHE=str(tmp_path), CXX="false")
    assert output == "0.0\n"
    assert "false could not build the executor" in errors


def test_a_built_executor_needs_no_compiler(tmp_path):
    assert run(TRAIN, PATH=str(tmp_path)) == ("1.0\n", "")


@pytest.mark.parametrize(("onednn", "aten"), [("AVX2", "avx2"), ("SSE41", "default")])
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction sets are x86's")
def test_only_kernels_that_an_older_processor_can_run_are_tried(onednn, aten):
    program = """
        twins = Twins(small_network().float(), tolerance={"rtol": 1e-3, "atol": 1e-4})
        print(twins.train(12, lambda: (torch.randn(5, 6), torch.randint(3, (5,)))).scheduled_fraction)
    """
    assert run(program, ONEDNN_MAX_CPU_ISA=onednn, ATEN_CPU_CAPABILITY=aten)[0] == "1.0\n"


@pytest.mark.timeout(420)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
def test_the_kernels_are_right_with_the_narrowest_vectors():
    assert_kernels_are_right(CXX="g++ -mno-avx")


@pytest.mark.timeout(420)
@pytest.mark.skipif(not shutil.which("clang++"), reason="clang is not installed")
def test_the_kernels_are_right_under_clang():
    assert_kernels_are_right(CXX="clang++")


@pytest.mark.timeout(420)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
def test_the_kernels_and_the_executor_stay_within_their_memory_with_avx2():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    compiler = "g++ -mno-avx512f -fsanitize=address"
    lowered = "tests/runtime/test_tiles.py", "tests/rewrites/test_loops.py", "tests/rewrites/test_parts_in_place.py"
    assert_kernels_are_right(*lowered, CXX=compiler, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.timeout(420)
def test_the_executor_shares_its_block_among_lanes_and_tiles_without_a_race():
    """torch's own kernels are not instrumented, and get one thread each."""
    runtime = subprocess.check_output(["g++", "-print-file-name=libtsan.so"], text=True).strip()
    compiler = shlex.join(["g++", "-fsanitize=thread", "-include", str(Path(__file__).with_name("visible_threads.h"))])
    sanitized = {"CXX": compiler, "LD_PRELOAD": runtime, "TSAN_OPTIONS": "halt_on_error=1"}
    assert_tests_pass("tests/runtime/test_tiles.py", "-k", "eagers", OMP_THREAD_LIMIT="1", **sanitized)


def copy_of(cache, folder):
    shutil.copytree(cache / "executor", folder / "executor")
    (library,) = (folder / "executor").glob("*.so")
    return library


def test_a_read_only_cache_serves_its_executor_and_its_plans(cache, tmp_path):
    copy_of(cache, tmp_path)
    program = "twins = Twins(small_network()); settle(twins.step); print(twins.report().to_dict()['from_cache'])"
    assert run(program, OPWEAVE_CACHE=str(tmp_path)) == ("False\n", "")
    # Permissions do not stop root, so the folder is made to answer as a read-only file system does.
    read_only = f"import os; os.access = lambda path, mode: not (mode & os.W_OK and {str(tmp_path)!r} in str(path))\n"
    assert run(read_only + program, OPWEAVE_CACHE=str(tmp_path)) == ("True\n", "")


def test_a_library_that_does_not_load_is_rebuilt(cache, tmp_path):
    library = copy_of(cache, tmp_path)
    library.write_bytes(b"for another C++ runtime")
    library.with_suffix(".sha256").write_text(hashlib.sha256(library.read_bytes()).hexdigest())
    output, errors = run(TRAIN, OPWEAVE_CACHE=str(tmp_path))
    assert output == "1.0\n" and "building the native executor" in errors


def test_another_compiler_does_not_get_this_ones_executor(cache, tmp_path):
    copy_of(cache, tmp_path)
    assert "false could not build the executor" in run(TRAIN, OPWEAVE_CACHE=str(tmp_path), CXX="false")[1]


def test_a_cache_on_a_noexec_mount_serves_its_executor(cache, tmp_path):
    mount = f"mount -t tmpfs -o noexec none {tmp_path}"
    in_a_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*in_a_namespace, mount], timeout=30).returncode:
        pytest.skip("this user may not make a mount namespace")
    prefix = [*in_a_namespace, f'{mount} && cp -rL {cache}/executor {tmp_path} && exec "$@"', "sh"]
    assert finish(start(TRAIN, prefix, OPWEAVE_CACHE=str(tmp_path))) == ("1.0\n", "")


def test_build_fills_the_cache_for_a_machine_without_a_compiler(tmp_path):
    facts = json.loads(opweave_build("--json", OPWEAVE_CACHE=str(tmp_path)))
    assert facts["executor"].startswith("built now") and facts["library"].startswith(str(tmp_path))
    assert run(TRAIN, OPWEAVE_CACHE=str(tmp_path), PATH="") == ("1.0\n", "")


def test_build_says_what_it_found(opweave):
    printed = opweave("build")
    assert torch.__version__ in printed and "for this processor" in printed


def test_build_gives_the_cause_if_it_cannot(tmp_path):
    assert "Install g++" in opweave_build(status=2, OPWEAVE_CACHE=str(tmp_path), PATH="", CXX="")
    assert "false could not build" in opweave_build(status=2, OPWEAVE_CACHE=str(tmp_path), CXX="false")


def test_build_refuses_a_cache_that_cannot_keep_the_executor(cache, tmp_path):
    """The compiler is a stand-in that copies the built library."""
    (compiler := tmp_path / "c++").write_text(
        f'#!/bin/sh\nfor last; do :; done\n[ "$last" = --version ] || cp {copy_of(cache, tmp_path)} "$last"\n'
    )
    compiler.chmod(0o755)
    assert "not writable" in opweave_build(status=2, OPWEAVE_CACHE=str(compiler / "cache"), CXX=str(compiler))

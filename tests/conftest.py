import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from manual import ROOT

from opweave.cli.main import main
from opweave.runtime.cpu.build import executor_problem

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# CI names a folder for all its runs of pytest. A run with another compiler keeps its executor to itself.
BUILT_EXECUTOR = None if "CXX" in os.environ else os.environ.get("TEST_EXECUTOR_FOLDER")


@pytest.fixture(scope="session")
def cache(tmp_path_factory, worker_id):
    """A cache that starts empty. Workers that run side by side share the executor, so it is built once."""
    folder = tmp_path_factory.mktemp("cache")
    if BUILT_EXECUTOR or worker_id != "master":
        shared = Path(BUILT_EXECUTOR or tmp_path_factory.getbasetemp().parent / "executor")
        shared.mkdir(exist_ok=True)
        (folder / "executor").symlink_to(shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWEAVE_CACHE", str(folder))
        assert executor_problem() is None
        yield folder


@pytest.fixture(autouse=True)
def fresh_start(cache):
    for folder in ("plans", "captures", "checks", "jobs"):
        shutil.rmtree(cache / folder, ignore_errors=True)
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def small_workload():
    """By name: one of the benchmark's architectures, shrunk, with its `model`, `loss_fn` and `make_batch`."""
    models = benchmark_module("models").MODELS
    return lambda name: models[name](small=True)


@pytest.fixture(scope="session")
def small_trainer():
    """By name: one of the benchmark's whole steps, shrunk."""
    steps = benchmark_module("training_steps").STEPS
    return lambda name: steps[name](width=8, rows=60 if name == "gin" else 8)


def benchmark_module(name):
    spec = importlib.util.spec_from_file_location(f"small_{name}", ROOT / "benchmarks/workloads" / f"{name}.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # Dynamo looks for it there.
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def opweave(capsys, monkeypatch):
    """Runs a command in this process. Returns what it printed: its error, if `status` is not 0."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["opweave", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def ordinary_ctrl_c():
    """A shell starts background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)

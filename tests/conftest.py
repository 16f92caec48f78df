import shutil
import sys

import pytest
import torch
from hypothesis import settings

from opweave.cli.main import main
from opweave.runtime.cpu.build import executor_problem

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """The executor is built once, into a cache that starts empty."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWEAVE_CACHE", str(folder))
        assert executor_problem() is None
        yield folder


@pytest.fixture(autouse=True)
def fresh_start(cache):
    shutil.rmtree(cache / "plans", ignore_errors=True)
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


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

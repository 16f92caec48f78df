"""Tests of the benchmarks' peers, converters and cases."""

import json
import sys

import pytest
from folder_fixtures import data  # noqa: F401

from opweave.cli.main import main


@pytest.fixture(scope="session", autouse=True)
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWEAVE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def plan(capsys, monkeypatch):
    """Runs `opweave pipeline` in this process, and returns its facts."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opweave", "pipeline", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        assert end.value.code == 0, printed.err
        return json.loads(printed.out)

    return run

"""Fixtures for the tests of the parts that need neither torch nor the executor. Each folder's conftest imports them."""

import os
from pathlib import Path

import pytest
from manual import ROOT


@pytest.fixture(autouse=True)
def fresh_start(request):
    """Replaces the fixture of that name that builds the executor, except for a test that asks for `cache`."""
    if "cache" in request.fixturenames:
        request.getfixturevalue("fresh_start")


@pytest.fixture(scope="session")
def data():
    """Public graphs and traces that others recorded. They are not part of the project."""
    folder = Path(os.environ.get("OPWEAVE_TEST_DATA") or ROOT.parent / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("no public test data: set OPWEAVE_TEST_DATA to its folder")
    return folder

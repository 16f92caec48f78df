"""Tests of the commands that work on files. They need neither torch nor the executor."""

import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def fresh_start():
    """Replaces the fixture of that name that builds the executor."""


@pytest.fixture(scope="session")
def data():
    """Public graphs and traces that others recorded. They are not part of the project."""
    folder = Path(os.environ.get("OPWEAVE_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("no public test data: set OPWEAVE_TEST_DATA to its folder")
    return folder

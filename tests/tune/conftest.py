import pytest


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    """Replaces the fixture of that name that builds the executor. The caller's own settings would be the baseline."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)

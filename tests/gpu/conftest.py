"""What only a real GPU can show: `make test-gpu`. An illegal address spoils its process, so the files run apart."""

import pytest
import torch


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """The GPU's route needs no executor."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch built for it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWEAVE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder

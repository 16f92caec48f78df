"""Leaves the autocast regions that a training loop has put round a whole step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def without_autocast() -> AbstractContextManager[None]:
    """For backward passes and updates, which a plain loop runs outside the region."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return _disabled()
    return nullcontext()


@contextmanager
def _disabled() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield

"""Why a runner could not run a program. In each case nothing of it has run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opweave.core.errors import OpweaveError
from opweave.rewrites.selfcheck.dry_run import DryRunError

NO_GPU_MEMORY = "there was not enough GPU memory"


class InputsRefusedError(Exception):
    """An input is not laid out as captured, or one that is written overlaps another."""


class UnschedulableError(Exception):
    """Preparing the program failed."""


@contextmanager
def preparing() -> Iterator[None]:
    """An operator or a torch release that we did not foresee must not end the user's training."""
    try:
        yield
    except Exception as error:
        if type(error) is OpweaveError or isinstance(error, Warning | DryRunError):
            raise
        raise UnschedulableError(
            f"its program could not be prepared on torch {torch.__version__} ({error!r})"
        ) from error

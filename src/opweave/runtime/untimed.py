"""The two modes in which a run must repeat: torch's deterministic one, and `OPWEAVE_REPRODUCIBLE=1`."""

import torch

from opweave.machine.reproducibility import is_reproducible
from opweave.runtime.cpu.build import executor_problem


def timing_may_decide() -> bool:
    return not (torch.are_deterministic_algorithms_enabled() or is_reproducible())


def prepare_to_repeat() -> None:
    """Call it before a step's first eager call. Its operators must repeat too."""
    if is_reproducible() and executor_problem() is None:
        torch.ops.opweave.order_indexed_writes()

"""opweave makes a PyTorch training step faster by scheduling its operators.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opweave.core.errors import OpweaveError, OpweaveWarning

if TYPE_CHECKING:
    from opweave.step.backend import report
    from opweave.step.train_step import TrainStep

__all__ = ["OpweaveError", "OpweaveWarning", "TrainStep", "report"]
_HOMES = {"TrainStep": "opweave.step.train_step", "report": "opweave.step.backend"}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands do not need it.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'opweave' has no attribute {name!r}")

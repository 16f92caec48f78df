"""opweave makes a PyTorch training step faster by scheduling its operators.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

from typing import TYPE_CHECKING, Any

from opweave.core.errors import OpweaveError, OpweaveWarning

if TYPE_CHECKING:
    from opweave.step.train_step import TrainStep

__all__ = ["OpweaveError", "OpweaveWarning", "TrainStep"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands do not need it.
    if name == "TrainStep":
        from opweave.step.train_step import TrainStep

        return TrainStep
    raise AttributeError(f"module 'opweave' has no attribute {name!r}")

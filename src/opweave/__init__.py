"""opweave makes a PyTorch training step faster by scheduling its operators.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opweave.core.errors import OpweaveError, OpweaveWarning

if TYPE_CHECKING:
    from opweave.capture.tensorflow_profile import save_tensorflow_profile
    from opweave.distributed.strategies import DataParallel, ModelParallel, ParameterServer, Pipeline
    from opweave.step.backend import report
    from opweave.step.compiled import compile
    from opweave.step.train_step import TrainStep

__all__ = [
    "DataParallel",
    "ModelParallel",
    "OpweaveError",
    "OpweaveWarning",
    "ParameterServer",
    "Pipeline",
    "TrainStep",
    "compile",
    "report",
    "save_tensorflow_profile",
]
_HOMES = {"TrainStep": "opweave.step.train_step", "report": "opweave.step.backend"}
_HOMES["compile"] = "opweave.step.compiled"
_HOMES["save_tensorflow_profile"] = "opweave.capture.tensorflow_profile"
_HOMES |= dict.fromkeys(
    ("DataParallel", "ModelParallel", "ParameterServer", "Pipeline"), "opweave.distributed.strategies"
)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands do not need it.
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'opweave' has no attribute {name!r}")

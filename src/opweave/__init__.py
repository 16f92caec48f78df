"""opweave makes a PyTorch training step faster by scheduling its operators.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opweave.core.errors import OpweaveError, OpweaveWarning
from opweave.core.import_time import import_time

if TYPE_CHECKING:
    from opweave.api.auto.switch import disable, enable
    from opweave.api.compiled import compile
    from opweave.api.reports import report
    from opweave.api.train_step import TrainStep
    from opweave.capture.tensorflow_profile import save_tensorflow_profile
    from opweave.distributed.strategies import DataParallel, ModelParallel, ParameterServer, Pipeline

__all__ = [
    "DataParallel",
    "ModelParallel",
    "OpweaveError",
    "OpweaveWarning",
    "ParameterServer",
    "Pipeline",
    "TrainStep",
    "compile",
    "disable",
    "enable",
    "report",
    "save_tensorflow_profile",
]
_HOMES = {"TrainStep": "opweave.api.train_step"}
_HOMES["_compile_region"] = "opweave.api.backend"  # The entry point of `backend="opweave"`.
_HOMES["compile"] = "opweave.api.compiled"
_HOMES["save_tensorflow_profile"] = "opweave.capture.tensorflow_profile"
_HOMES |= dict.fromkeys(
    ("DataParallel", "ModelParallel", "ParameterServer", "Pipeline"), "opweave.distributed.strategies"
)
_WITHOUT_TORCH = {"report": "opweave.api.reports", **dict.fromkeys(("enable", "disable"), "opweave.api.auto.switch")}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and most commands do not need it.
    if name in _WITHOUT_TORCH:
        return getattr(importlib.import_module(_WITHOUT_TORCH[name]), name)
    if _HOMES.get(name, "").startswith("opweave.api"):
        return getattr(import_time.import_module(_HOMES[name]), name)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'opweave' has no attribute {name!r}")

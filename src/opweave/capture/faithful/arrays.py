"""Leaves NumPy to NumPy. Dynamo would do its work with torch, or call an array's methods while it traces."""

from typing import Any

import numpy as np
from torch._dynamo.variables import ConstantVariable, VariableTracker

from opweave.capture.faithful.departure import DepartureError

_ON_NUMBERS = (np.prod, np.sum, np.mean, np.max, np.min)  # Besides the ufuncs.
_NUMBER_TYPES = (np.float64, np.int64, np.bool_)


class OpaqueArray(VariableTracker):
    """It can be passed on. Any use is a graph break, as for every variable that defines none."""

    def __init__(self, kind: type, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind = kind

    def python_type(self) -> type:
        return self.kind


def call_numpy_function(original: Any, function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """NumPy itself works out `np.sqrt(width)` and the like, so that they break no graph."""
    is_pure = isinstance(function.value, np.ufunc) or function.value in _ON_NUMBERS
    if is_pure and not kwargs and all(arg.is_python_constant() for arg in args):
        with np.errstate(all="raise"):
            try:
                result = function.value(*(arg.as_python_constant() for arg in args))
            except (ArithmeticError, TypeError, ValueError):
                result = None
        if type(result) in _NUMBER_TYPES:
            return ConstantVariable.create(result.item())
    raise DepartureError("it calls NumPy")

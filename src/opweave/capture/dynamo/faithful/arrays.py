"""Leaves NumPy to NumPy. Dynamo would do its work with torch, or call an array's methods while it traces."""

from typing import Any

import numpy as np
import torch
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.source import NumpyTensorSource
from torch._dynamo.variables import ConstantVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, inline
from opweave.capture.dynamo.faithful.numbers.variable import NumberVariable, fixed

_ON_NUMBERS = (np.cumsum, np.cumprod)  # Besides the ufuncs.
_NUMBER_TYPES = (np.float64, np.int64, np.bool_)


class OpaqueArray(VariableTracker):
    """It can be passed on. Any use is a graph break, as for every variable that defines none."""

    def __init__(self, array: np.ndarray[Any, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.array = array

    def python_type(self) -> type:
        return type(self.array)

    def get_real_python_backed_value(self) -> Any:
        return self.array  # For `id()`, which Dynamo then guards.


class _KnownNumbers(VariableTracker):
    """A row that NumPy has made of constants, such as offsets. Only iterating over it breaks no graph."""

    def __init__(self, numbers: tuple[Any, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.numbers = numbers

    def python_type(self) -> type:
        return np.ndarray

    def unpack_var_sequence(self, tx: Any) -> list[VariableTracker]:
        return [NumberVariable(fixed(number)) for number in np.array(self.numbers)]

    def tp_iter_impl(self, tx: Any) -> VariableTracker:
        return inline(tx, _iterate, TupleVariable(self.unpack_var_sequence(tx)))  # type: ignore[no-any-return]

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from("numpy", "array"))
        codegen(ConstantVariable.create(self.numbers))
        codegen.extend_output(create_call_function(1, False))


def _iterate(numbers: tuple[Any, ...]) -> Any:
    return iter(numbers)


def converts_an_array(function: Any, args: Args) -> bool:
    is_conversion = any(function is known for known in (torch.as_tensor, torch.from_numpy, torch.tensor))
    return is_conversion and bool(args) and isinstance(args[0].realize(), OpaqueArray)


def convert_array(tx: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The array becomes an input of the graph, as a tensor over the same memory."""
    given: Any = args[0].realize()
    array = given.array
    is_plain = type(array) is np.ndarray and array.dtype.kind in "biuf" and array.dtype.isnative
    if not (is_plain and array.flags.writeable and min(array.strides, default=0) >= 0) or len(args) > 1:
        raise DepartureError("it makes a tensor of an unusual NumPy array")
    if not kwargs.keys() <= {"dtype", "device"} or tx.symbolic_torch_function_state.in_torch_function_mode():
        raise DepartureError("it makes a tensor of a NumPy array, with other options than dtype and device")
    inputs = vars(tx.output).setdefault("_opweave_arrays", {})
    if (source := given.source) not in inputs:
        inputs[source] = VariableBuilder(tx, NumpyTensorSource(source))(torch.from_numpy(array))
    options = {**kwargs, "copy": ConstantVariable.create(function is torch.tensor)}
    return inputs[source].call_method(tx, "detach", [], {}).call_method(tx, "to", [], options)


def call_numpy_function(original: Any, function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """NumPy itself works out `np.cumsum(widths)` and the like, so that they break no graph."""
    is_pure = isinstance(function.value, np.ufunc) or function.value in _ON_NUMBERS
    if is_pure and not kwargs and all(arg.is_python_constant() for arg in args):
        with np.errstate(all="raise"):
            try:
                result = function.value(*(arg.as_python_constant() for arg in args))
            except (ArithmeticError, TypeError, ValueError):
                result = None
        if type(result) is np.ndarray and result.ndim == 1 and result.size and result.dtype.type in _NUMBER_TYPES:
            return _KnownNumbers(tuple(result.tolist()))
    raise DepartureError("it calls NumPy")

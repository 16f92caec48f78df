"""Where numbers enter and leave a trace. Any other way to a symbolic float or a tensor's value is a graph break."""

from typing import Any

import numpy as np
import torch
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.pgo import FrameStateSizeEntry
from torch._dynamo.source import is_from_defaults
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, builder
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override
from opweave.capture.dynamo.faithful.numbers.terms import Given
from opweave.capture.dynamo.faithful.numbers.variable import NUMPY_SCALARS, NumberVariable, Operand, fixed
from opweave.capture.dynamo.selections import goes_beyond

_INFER_A_TYPE = (torch.tensor, torch.as_tensor, torch.asarray)


class ChangingNumbers(set[str]):
    """The names of the sources whose numbers Python reads anew for each call."""


def _has_changed(wrapper: Any, value: Any) -> bool:
    """Since an earlier trace of this code."""
    source = wrapper.source
    entry = builder.process_automatic_dynamic(
        wrapper.tx,
        source.name,
        FrameStateSizeEntry.make_scalar(value),
        is_unspecialized_nn_module=source.guard_source.is_unspecialized_nn_module(),
    )
    return torch._dynamo.config.automatic_dynamic_shapes and not isinstance(entry.scalar, int | float)


def _wrap_number(original: Any, wrapper: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    source = wrapper.source
    if source.guard_source.name == "CONSTANT":
        return original(wrapper, value, *args, **kwargs)
    operand = Operand(Given(source), value)
    wrapper.install_guards(GuardBuilder.TYPE_MATCH)
    if _has_changed(wrapper, value):
        notes_on(wrapper.tx.output, ChangingNumbers).add(source.name)
        return NumberVariable(operand, source=source)
    wrapper.install_guards(GuardBuilder.CONSTANT_MATCH)
    if type(value) is float and value == 0 and not source.guard_source.is_unspecialized_nn_module():
        operand.fix()  # Dynamo's guard would let -0.0 pass. Every layer's dropout rate is spared the cost.
    return ConstantVariable.create(value, source=source)


def _wrap_object(original: Any, wrapper: Any, value: Any) -> Any:
    """Dynamo would make an array of a NumPy scalar, and a tensor of that."""
    if not isinstance(value, np.generic):
        return original(wrapper, value)
    if not isinstance(value, NUMPY_SCALARS) or isinstance(value, np.timedelta64):
        raise DepartureError(f"it uses a NumPy {type(value).__name__}")
    wrapper.install_guards(GuardBuilder.TYPE_MATCH)
    operand = Operand(Given(wrapper.source), value)
    if not _has_changed(wrapper, value.item()):
        operand = fixed(operand.fix())
    return NumberVariable(operand, source=wrapper.source)


def _wrap_random_number(*_: Any) -> Any:
    raise DepartureError("it draws from Python's random module")  # Dynamo would make a float32 tensor of the number.


def _generate(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    variable = value.unwrap() if hasattr(value, "unwrap") else value
    if type(variable) is NumberVariable:
        return original(codegen, variable.operand.source)  # type: ignore[no-any-return]
    original(codegen, value, *args, **kwargs)


def _call_torch_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """An operator gets a NumPy scalar as a Python number, as in eager. Only these look at its type."""
    if any(function.value is known for known in _INFER_A_TYPE) and "dtype" not in kwargs:
        data = (args or list(kwargs.values()))[0].realize()
        if type(data) is NumberVariable and isinstance(value := data.operand.value, np.generic):
            kwargs = {**kwargs, "dtype": ConstantVariable.create(getattr(torch, value.dtype.name))}
        elif _has_numpy_scalars(data):
            raise DepartureError("it makes a tensor of a list with NumPy scalars")
    if function.value is torch.split:
        _check_split_size(args, kwargs)
    return original(function, tx, args, kwargs)


def _check_split_size(args: Args, kwargs: Kwargs) -> None:
    """`split` is written in Python, and takes anything but Python's own int for a list."""
    given = (item.realize() for item in (*args, *kwargs.values()))
    if any(type(item) is NumberVariable and _has_numpy_scalars(item) for item in given):
        raise DepartureError("it gives split() a NumPy scalar")


def _has_numpy_scalars(variable: Any) -> bool:
    variable = variable.realize()
    if type(variable) is NumberVariable:
        return isinstance(variable.operand.value, np.generic)
    items = vars(variable).get("items")
    return isinstance(items, list) and any(map(_has_numpy_scalars, items))


def _create_symbolic_number(original: Any, tx: Any, proxy: Any, *args: Any, **kwargs: Any) -> Any:
    made = original(tx, proxy, *args, **kwargs)
    if type(made) is not SymNodeVariable or proxy.node.op == "placeholder":
        return made
    examples = [made.sym_num, *(node.meta.get("example_value") for node in proxy.node.all_input_nodes)]
    if goes_beyond(made.sym_num, examples[1:]):
        raise DepartureError("it reads a tensor's value")
    if any(isinstance(example, torch.SymFloat) for example in examples):
        raise DepartureError("it computes with a changing float in a way that only Python can")
    return made


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "item":
        raise DepartureError("it calls .item()")
    if name == "split":
        _check_split_size(args, kwargs)
    return original(tensor, tx, name, args, kwargs)


def _is_constant_integer(_: Any, value: int, source: Any) -> bool:
    """Dynamo would trace again for every value of a module's or a global counter."""
    return bool(is_from_defaults(source))


OVERRIDES: tuple[Override, ...] = (
    (builder.VariableBuilder, "wrap_symint", _wrap_number),
    (builder.VariableBuilder, "wrap_symfloat", _wrap_number),
    (builder.VariableBuilder, "wrap_unspecialized_primitive", _wrap_random_number),
    (builder.VariableBuilder, "_wrap", _wrap_object),
    (PyCodegen, "__call__", _generate),
    (TorchInGraphFunctionVariable, "call_function", _call_torch_function),
    (SymNodeVariable, "create", _create_symbolic_number),
    (TensorVariable, "call_method", _call_tensor_method),
)
COUNTER_OVERRIDES: tuple[Override, ...] = ((builder, "is_int_specialization_case", _is_constant_integer),)

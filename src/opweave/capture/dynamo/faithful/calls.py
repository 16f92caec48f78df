"""The calls that Dynamo would trace with another meaning than eager's, and what it does with them instead.

Each override takes Dynamo's own method first. It traces the call faithfully, or raises `DepartureError`, which becomes
a graph break: then Python makes the call itself.
"""

import inspect
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._dynamo import decorators
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import SkipFunctionVariable, WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.misc import NumpyVariable
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.distributions import constraints, kl
from torch.distributions.utils import lazy_property

from opweave.capture.dynamo.faithful.arrays import OpaqueArray, call_numpy_function, convert_array, converts_an_array
from opweave.capture.dynamo.faithful.caches import call_cached
from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, inline
from opweave.capture.dynamo.faithful.handlers import is_inside_try
from opweave.capture.dynamo.faithful.validation import is_validating, validate
from opweave.capture.private_api import READ_ATTRIBUTE
from opweave.capture.schemas import changes_shape_in_place

OPTIMIZERS_FOLDER = f"{Path(torch.optim.__file__).parent}/"
# People catch the errors of these, as when a matrix needs more jitter.
_FAIL_ON_VALUES = frozenset({"cholesky", "inverse", "inv", "solve", "lstsq", "eig", "eigh", "svd", "multinomial"})


def _call_torch_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if converts_an_array(function.value, args):
        return convert_array(tx, function.value, args, kwargs)
    name = getattr(function.value, "__name__", "")
    is_check = name == "_is_all_true" and is_validating(tx)
    if (is_check or name.removeprefix("linalg_") in _FAIL_ON_VALUES) and is_inside_try(tx):
        raise DepartureError("an operator that may raise is inside try, whose handler a graph would skip")
    return validate(tx, args[0]) if is_check else original(function, tx, args, kwargs)


def _call_skipped_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.value is constraints.is_dependent:
        return ConstantVariable.create(issubclass(args[0].python_type(), constraints._Dependent))
    return original(function, tx, args, kwargs)


def _call_python_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dynamo cannot trace the first look-up of a divergence's formula, which later ones remember."""
    if function.fn is kl.kl_divergence and len(args) == 2:
        kinds = args[0].python_type(), args[1].python_type()
        kl._KL_MEMOIZE.setdefault(kinds, kl._dispatch_kl(*kinds))
    return original(function, tx, args, kwargs)


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name in ("register_hook", "register_post_accumulate_grad_hook"):
        raise DepartureError("it registers a hook on a tensor")
    if changes_shape_in_place(name) and _is_input(tx, tensor):
        raise DepartureError(f"{name}() changes the shape of an input")
    return original(tensor, tx, name, args, kwargs)


def _is_input(tx: Any, tensor: Any) -> bool:
    """Also when it came back from a method that had nothing to do, such as `contiguous()`."""
    example = tensor.proxy.node.meta.get("example_value")
    placeholders = tx.output.root_tracer.graph.find_nodes(op="placeholder")
    return any(node.meta.get("example_value") is example for node in placeholders)


def _call_checkpoint(original: Any, operator: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    """A reentrant checkpoint is an autograd function, which sees only the tensors that it is given and returns."""
    setting = kwargs.get("use_reentrant")
    if setting is not None and setting.as_python_constant() is False:
        return original(operator, tx, args, kwargs)
    if not any(isinstance(arg.realize(), TensorVariable) and arg.requires_grad for arg in args[1:]):  # type: ignore[attr-defined]
        return inline(tx, _without_gradients, *args)
    result = original(operator, tx, args, kwargs)
    results = result.items if result.python_type() is tuple else [result]
    if not all(isinstance(item.realize(), TensorVariable | ConstantVariable) for item in results):
        raise DepartureError("a reentrant checkpoint returns tensors inside a container")
    return result


def _only_for_optimizers(original: Any, *args: Any, **kwargs: Any) -> None:
    """To trace an optimizer's own `step()`, Dynamo marks its groups as capturable, and its parameters as static.

    It would do so for any code that reads `param_groups`.
    """
    file = InstructionTranslator.current_tx().output.current_tx.f_code.co_filename
    if file.startswith(OPTIMIZERS_FOLDER) and "lr_scheduler" not in file:
        original(*args, **kwargs)


def _mark_static(original: Any, tensor: Any, guard: bool = False) -> None:
    """Only a guarded mark makes a constant of the tensor. Every module's parameters get the other kind."""
    if guard:
        _only_for_optimizers(original, tensor, guard)
    else:
        original(tensor, guard)


def _read_from_class(original: Any, kind: Any, tx: Any, name: str) -> Any:
    """Validation asks which parameters are lazy, and Dynamo fails to guard on the answer."""
    if is_validating(tx) and isinstance(found := inspect.getattr_static(kind.value, name, None), lazy_property):
        return UserDefinedObjectVariable(found)
    return original(kind, tx, name)


def _wrap_object(original: Any, builder: Any, value: Any) -> Any:
    """For an object that the function finds, such as an argument or an attribute."""
    if isinstance(value, np.ndarray) and not torch._dynamo.config.trace_numpy:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return OpaqueArray(value, source=builder.source)
    variable = original(builder, value)
    if type(value) is deque and value.maxlen is not None:  # Dynamo would let it grow.
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def _without_gradients(function: Callable[..., Any], *args: Any) -> Any:
    with torch.no_grad():
        return function(*args)


OVERRIDES: tuple[Override, ...] = (
    (TorchInGraphFunctionVariable, "call_function", _call_torch_function),
    (SkipFunctionVariable, "call_function", _call_skipped_function),
    (UserFunctionVariable, "call_function", _call_python_function),
    (TensorVariable, "call_method", _call_tensor_method),
    (NumpyVariable, "call_function", call_numpy_function),
    (WrapperUserFunctionVariable, "call_function", call_cached),
    (CheckpointHigherOrderVariable, "_call_function", _call_checkpoint),
    (OptimizerVariable, "_set_capturable", _only_for_optimizers),
    (decorators, "mark_static_address", _mark_static),
    (UserDefinedClassVariable, READ_ATTRIBUTE, _read_from_class),
    (VariableBuilder, "_wrap", _wrap_object),
)

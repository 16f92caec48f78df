"""What the overrides of Dynamo's tracing share. `tx` is Dynamo's interpreter of one frame."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import BuiltinVariable, UserFunctionVariable, VariableTracker, builtin

Args = list[VariableTracker]
Kwargs = dict[str, VariableTracker]
# One of Dynamo's classes or modules, the name of a function in it, and a replacement that takes that function first.
Override = tuple[Any, str, Callable[..., Any]]
SETATTR_OWNER = getattr(builtin, "SetAttrBuiltinVariable", BuiltinVariable)  # Older releases have one for all builtins.
# How Dynamo asks a variable for its length or its items. It takes a missing answer for Python's own TypeError.
CONTAINER_METHODS = [name for name in vars(VariableTracker) if name.startswith(("sq_", "mp_", "tp_iter_impl"))]


class DepartureError(Exception):
    """A graph cannot hold this call with eager's meaning."""

    def break_graph(self) -> NoReturn:
        unimplemented(gb_type=str(self), context="", explanation="It must run as in eager.", hints=[])


def add_node(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    return tx.output.create_proxy("call_function", function, args, {})


def arguments_of(function: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """Those that were given, by name."""
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise DepartureError(f"it raises an exception: {error}") from None


def parts_of_method(method: Any) -> tuple[Any, Any]:
    """The Python function, and the variable that it is bound to."""
    if hasattr(method, "im_self"):  # As in newer releases.
        return method.get_function(), method.im_self
    return method.fn, method.obj


def function_behind(variable: Any) -> Any:
    """The Python function or builtin that a variable stands for, or None."""
    return getattr(variable.realize(), "_fn", None) or getattr(variable.realize(), "fn", None)


def example_of(tensor: Any) -> Any:
    return tensor.as_proxy().node.meta["example_value"]


def tensors_in(variable: Any) -> list[Any]:
    """One tensor, or a list or tuple of them."""
    variable = variable.realize()
    is_sequence = not variable.is_tensor() and issubclass(variable.python_type(), list | tuple)
    items = [item.realize() for item in getattr(variable, "items", [variable])] if is_sequence else [variable]
    if not all(item.is_tensor() and item.python_type() in (torch.Tensor, torch.nn.Parameter) for item in items):
        raise DepartureError("it takes gradients of something other than plain tensors")
    return items


def attribute_set_on_tensor(function: Any, args: Args) -> str | None:
    """For a call of `SETATTR_OWNER`."""
    is_setattr = type(function) is not BuiltinVariable or function.fn is setattr
    if is_setattr and len(args) == 3 and args[0].is_tensor() and args[1].is_python_constant():
        return str(args[1].as_python_constant())
    return None


def is_in_subgraph(tx: Any) -> bool:
    """As inside a checkpoint or an autograd function."""
    return tx.output.current_tracer is not tx.output.root_tracer


def inline(tx: Any, function: Callable[..., Any], *args: VariableTracker) -> Any:
    return tx.inline_user_function_return(UserFunctionVariable(function), list(args), {})  # type: ignore[arg-type]

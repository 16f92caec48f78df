"""Finds what a recording would get wrong in Dynamo's graph. Such a graph runs eagerly."""

import re
import types
from typing import Any

import torch
from torch.fx import Node

from opweave.capture.communication import communication_obstacle
from opweave.capture.dynamo import effects
from opweave.capture.dynamo.substitutes import name_of
from opweave.capture.record.checkpoint import run_checkpointed
from opweave.capture.record.custom_operators import is_custom_operator

_TOUCHES_GENERATOR = re.compile(r"seed|rng_state|^[gs]et_state$")
_TRANSPARENT_OPERATORS = frozenset({"autograd_function_apply"})
# Their functions depend on nothing but their arguments. Dynamo puts those of einops into its graphs whole.
_KNOWN_PACKAGES = frozenset({"torch", "opweave", "einops", "builtins", "operator", "_operator", "math", "typing"})


def obstacle_in(node: Node) -> str | None:
    name = name_of(node)
    if isinstance(node.target, torch._ops.HigherOrderOperator) and name not in _TRANSPARENT_OPERATORS:
        return f"{name} cannot be scheduled"
    if _TOUCHES_GENERATOR.search(name):
        return "it reads or sets the random generator's state"
    is_on_gradients = name in ("requires_grad_", "detach_", "backward", "grad") or name.startswith("accumulate_grad")
    if is_on_gradients and node.target not in (effects.backward, torch.autograd.grad):
        return f"it calls {name}()"
    if node.target is torch.Tensor.set_ or name == "shallow_copy_data_":
        return "it assigns to a tensor's .data"
    if node.target is run_checkpointed and _has_checkpoint_context(node):
        return "it checkpoints with a context_fn"
    return untraced_python_in(node) or communication_obstacle(node)


def untraced_python_in(node: Node) -> str | None:
    if not _is_untraced_python(node):
        return None
    return f"Dynamo has not looked inside {name_of(node)}(), so it must run on every call"


def is_python_operator(target: Any) -> bool:
    """A custom operator whose code may read and change Python's objects."""
    if not is_custom_operator(target):
        return False
    overload = target if isinstance(target, torch._ops.OpOverload) else getattr(target, target.overloads()[0])
    return bool(overload._defined_in_python)


def tensor_method_of(node: Node) -> str | None:
    """The name of the method that it calls, directly or through an operator such as `*`."""
    is_operator = node.op == "call_function" and getattr(node.target, "__module__", None) == "_operator"
    name = f"__{name_of(node).strip('_')}__" if is_operator else name_of(node)
    return name if (is_operator or node.op == "call_method") and hasattr(torch.Tensor, name) else None


def _has_checkpoint_context(node: Node) -> bool:
    body = getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]
    return "_checkpoint_context_fn" in body.meta


def _is_untraced_python(node: Node) -> bool:
    """Such as a function under `allow_in_graph`, or a method that someone has added to tensors."""
    if (method := tensor_method_of(node)) is not None:
        return not _is_known(getattr(torch.Tensor, method))
    return node.op == "call_function" and (name_of(node).startswith("trampoline_") or not _is_known(node.target))


def _is_known(function: Any) -> bool:
    if isinstance(function, types.FunctionType):  # `functools.wraps` copies `__module__`, but not this.
        module = function.__globals__.get("__name__")
    else:
        module = getattr(function, "__module__", None) or type(function).__module__
    return str(module).partition(".")[0] in _KNOWN_PACKAGES

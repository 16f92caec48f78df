"""Keeps `autograd.grad` and `requires_grad_()` in the graph. A recording then sees the operators that they run."""

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.faithful.departure import (
    SETATTR_OWNER,
    Args,
    DepartureError,
    Kwargs,
    Override,
    add_node,
    arguments_of,
    attribute_set_on_tensor,
    example_of,
    is_in_subgraph,
    tensors_in,
)
from opweave.capture.private_api import READ_ATTRIBUTE
from opweave.capture.record.lineage import history_of


def _call_torch_function(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.value is not torch.autograd.grad or is_in_subgraph(tx):
        return original(function, tx, args, kwargs)
    given = arguments_of(torch.autograd.grad, args, kwargs)
    tensors_in(given["inputs"])
    if not stays_inside(tx, tensors_in(given["outputs"])):
        raise DepartureError("it differentiates a tensor that was computed before this graph")
    proxy = tx.output.create_proxy("call_function", torch.autograd.grad, *proxy_args_kwargs(args, kwargs))
    return wrap_fx_proxy(tx, proxy)


def stays_inside(tx: Any, results: list[Any]) -> bool:
    """Whether their whole history is in this graph. If so, that is guarded."""
    history = history_of([example_of(result) for result in results])
    leaves = set(map(id, history.leaves))
    sources = []
    for node in tx.output.root_tracer.graph.find_nodes(op="placeholder"):
        example = node.meta.get("example_value")
        if not isinstance(example, torch.Tensor):
            continue
        if example.grad_fn in history.nodes or (example.grad_fn is not None and has_subgraphs(tx)):
            return False
        if id(example) in leaves and not isinstance(example, torch.nn.Parameter):
            sources.append(node.meta["grapharg"].source)
    install_guard(*(AttrSource(source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH) for source in sources))
    return True


def has_subgraphs(tx: Any) -> bool:
    """The histories of their results are not the real ones."""
    return any(node.op == "get_attr" for node in tx.output.graph.nodes)


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name != "requires_grad_" or is_in_subgraph(tx):
        return original(tensor, tx, name, args, kwargs)
    flag = next(iter([*args, *kwargs.values()]), ConstantVariable.create(True))
    _require_gradient(tx, tensor, flag)
    return tensor


def _read_from_tensor(original: Any, tensor: Any, tx: Any, name: str) -> Any:
    """Dynamo takes `requires_grad_` of an input for a change of its shape."""
    if name == "requires_grad_":
        raise NotImplementedError  # Dynamo's word for "an ordinary method".
    return original(tensor, tx, name)


def _set_attribute(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if attribute_set_on_tensor(builtin, args) == "requires_grad":
        _require_gradient(tx, args[0].realize(), args[2])
        return ConstantVariable.create(None)
    return original(builtin, tx, args, kwargs)


def _require_gradient(tx: Any, tensor: Any, flag: Any) -> None:
    example, wanted = example_of(tensor), flag.as_python_constant()
    if example.requires_grad is wanted is True:
        return
    can_change = example.is_leaf and (not wanted or example.is_floating_point())
    if not can_change or type(wanted) is not bool or is_in_subgraph(tx):
        raise DepartureError("it changes requires_grad where a graph cannot")
    if example.requires_grad != wanted:
        add_node(tx, effects.require_gradient, tensor.as_proxy(), wanted)
        example.requires_grad_(wanted)
    tensor.requires_grad = wanted


OVERRIDES: tuple[Override, ...] = (
    (TorchInGraphFunctionVariable, "call_function", _call_torch_function),
    (TensorVariable, "call_method", _call_tensor_method),
    (TensorVariable, READ_ATTRIBUTE, _read_from_tensor),
    (SETATTR_OWNER, "call_function", _set_attribute),
)

"""Keeps `backward()`, `.grad`, `zero_grad()` and clipping in the graph, as nodes of `effects.py`.

Python may ask whether a `.grad` is None, so the trace follows that: `backward()` gives one to each leaf it reaches.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GradSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserMethodVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import GraphModule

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
    inline,
    is_in_subgraph,
    parts_of_method,
    tensors_in,
)
from opweave.capture.dynamo.faithful.derivatives import has_subgraphs, stays_inside
from opweave.capture.dynamo.faithful.handlers import is_inside_try
from opweave.capture.dynamo.faithful.hooked_weights import note_backward
from opweave.capture.dynamo.faithful.restarts import Break, depart_if_needed
from opweave.capture.private_api import READ_ATTRIBUTE
from opweave.capture.record.lineage import history_of

AFTER_A_BREAK = "its backward pass reaches what was computed before this graph"
_NONE = ConstantVariable.create(None)


@dataclass
class _Known:
    has_gradient: dict[int, tuple[torch.Tensor, bool]] = field(default_factory=dict)  # By the id of the example.
    is_complete: bool = True  # No backward pass has gone where the trace cannot follow.
    freed: set[Any] = field(default_factory=set)  # Autograd's nodes that a backward pass has used up.
    variables: dict[int, Any] = field(default_factory=dict)  # Of the gradients, so that `p.grad is p.grad`.

    def note(self, example: torch.Tensor, has_gradient: bool) -> None:
        self.has_gradient[id(example)] = example, has_gradient
        if not has_gradient:
            self.variables.pop(id(example), None)


def _known(tx: Any) -> _Known:
    if is_in_subgraph(tx):
        raise DepartureError("it touches gradients inside a checkpoint or an autograd function")
    depart_if_needed(Break.AT_GRADIENTS, tx)
    return _known_so_far(tx)


def _known_so_far(tx: Any) -> _Known:
    known: _Known = vars(tx.output).setdefault("_opweave_gradients", _Known())
    return known


def has_live_outputs(module: GraphModule) -> bool:
    """Whether someone could still differentiate one of them. Call this from a backend."""
    freed = _known_so_far(InstructionTranslator.current_tx()).freed
    inputs = {id(node.meta.get("example_value")) for node in module.graph.find_nodes(op="placeholder")}
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    made = [output for output in outputs if isinstance(output, torch.Tensor) and id(output) not in inputs]
    return any(output.grad_fn is not None and freed.isdisjoint(history_of([output]).nodes) for output in made)


def _backward(tx: Any, results: list[Any], seeds: Any, given: Kwargs) -> Any:
    known, examples = _known(tx), list(map(example_of, results))
    if is_inside_try(tx):
        raise DepartureError("backward() is inside try, whose handler a graph would skip")
    if not all(example.requires_grad for example in examples):
        raise DepartureError("it calls backward() on a tensor that needs no gradient")
    if not stays_inside(tx, results):
        raise DepartureError(AFTER_A_BREAK)
    inputs = None if given.get("inputs", _NONE).is_constant_none() else tensors_in(given["inputs"])
    retain_graph, create_graph = (
        given.get(name, _NONE).as_python_constant() for name in ("retain_graph", "create_graph")
    )
    history = history_of(examples)
    if not known.freed.isdisjoint(history.nodes):
        raise DepartureError("it calls backward() on what an earlier backward pass has used up")
    if create_graph:  # Otherwise gradients are summed in place.
        known.variables.clear()
    if not (create_graph if retain_graph is None else retain_graph):
        known.freed.update(history.nodes)
    if has_subgraphs(tx) or any(hasattr(node, "_forward_cls") for node in history.nodes):
        known.is_complete = False
        known.has_gradient = {key: entry for key, entry in known.has_gradient.items() if entry[1]}
    else:
        wanted = None if inputs is None else {id(example_of(tensor)) for tensor in inputs}
        for leaf in history.leaves:
            if wanted is None or id(leaf) in wanted:
                known.note(leaf, True)
    chosen = None if inputs is None else _proxies(inputs)
    note_backward(tx)
    add_node(tx, effects.backward, _proxies(results), seeds.as_proxy(), retain_graph, bool(create_graph), chosen)
    return _NONE


def zero_gradients(tx: Any, leaves: list[Any], given: Kwargs) -> Any:
    known = _known(tx)
    set_to_none = given["set_to_none"].as_python_constant() if "set_to_none" in given else True
    if set_to_none:
        for leaf in leaves:
            known.note(example_of(leaf), False)
    add_node(tx, effects.zero_gradients, _proxies(leaves), bool(set_to_none))
    return _NONE


def _read_gradient(tx: Any, leaf: Any) -> Any:
    known, example = _known(tx), example_of(leaf)
    grapharg = leaf.as_proxy().node.meta.get("grapharg")
    if id(example) in known.has_gradient:
        _, has_gradient = known.has_gradient[id(example)]
    elif not known.is_complete or not example.is_leaf:
        raise DepartureError("it reads a .grad that may or may not be None")
    elif grapharg is None:
        has_gradient = False
    else:
        has_gradient = grapharg.example.grad is not None
        guard = GuardBuilder.NOT_NONE_MATCH if has_gradient else GuardBuilder.NONE_MATCH
        install_guard(GradSource(grapharg.source).make_guard(guard))
    if not has_gradient:
        return _NONE
    if id(example) in known.variables:
        return known.variables[id(example)]
    if _may_be_unusual(tx, grapharg):
        raise DepartureError("it reads a .grad that is sparse or has a history")
    with tx.output.fake_mode:
        stand_in = torch.empty_like(example, requires_grad=False)
    create_graph = any(node.args[3] for node in tx.output.graph.find_nodes(op="call_function", target=effects.backward))
    if create_graph:
        with tx.output.fake_mode, torch.enable_grad():
            stand_in = _depending_on_every_leaf(stand_in, known)
    proxy = add_node(tx, effects.gradient_of, leaf.as_proxy())
    known.variables[id(example)] = wrap_fx_proxy(tx, proxy, example_value=stand_in)
    return known.variables[id(example)]


def _depending_on_every_leaf(stand_in: torch.Tensor, known: _Known) -> torch.Tensor:
    """A gradient with a history may lead anywhere, so what a later backward pass reaches is not known."""
    leaves = [leaf for leaf, _ in known.has_gradient.values() if leaf.requires_grad]
    return _UnknownHistory.apply(stand_in, *leaves)  # type: ignore[no-any-return]


class _UnknownHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, *leaves: torch.Tensor) -> torch.Tensor:
        ctx.leaves = leaves
        return stand_in.clone()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.leaves)


def _may_be_unusual(tx: Any, grapharg: Any) -> bool:
    gradient = None if grapharg is None else grapharg.example.grad
    if gradient is not None and gradient.is_sparse:
        return True
    lookups = torch.nn.functional.embedding, torch.nn.functional.embedding_bag
    nodes = [node for lookup in lookups for node in tx.output.graph.find_nodes(op="call_function", target=lookup)]
    return any(argument is True for node in nodes for argument in (*node.args[-1:], node.kwargs.get("sparse")))


def _clip_norm(tx: Any, given: Kwargs) -> Any:
    leaves = _leaves_in(tx, given["parameters"])
    dtypes = {example_of(leaf).dtype for leaf in leaves}
    if len(dtypes) != 1 or given.get("error_if_nonfinite", _NONE).as_python_constant():
        raise DepartureError("it clips gradients of several types, or with error_if_nonfinite")
    norm_type = given["norm_type"].as_python_constant() if "norm_type" in given else 2.0
    proxy = add_node(tx, effects.clip_norm, _proxies(leaves), given["max_norm"].as_proxy(), norm_type)
    with tx.output.fake_mode:
        norm = example_of(leaves[0]).new_empty((), requires_grad=False)
    return wrap_fx_proxy(tx, proxy, example_value=norm)


def _leaves_in(tx: Any, parameters: Any) -> list[Any]:
    _known(tx)
    return tensors_in(parameters if parameters.is_tensor() else inline(tx, _as_list, parameters))


def _as_list(parameters: Any) -> list[Any]:
    return list(parameters)


def _parameters_of(module: torch.nn.Module) -> list[Any]:
    return list(module.parameters())


def _proxies(tensors: list[Any]) -> list[Any]:
    return [tensor.as_proxy() for tensor in tensors]


def _call(original: Any, tx: Any, function: Any, args: Args, kwargs: Kwargs) -> None:
    function = function.realize()
    if isinstance(function, UserMethodVariable):
        called, owner = parts_of_method(function)
    else:
        called, owner = getattr(function, "fn", None) or getattr(function, "value", None), None
    if called is torch.autograd.backward:
        given = arguments_of(called, args, kwargs)
        tx.push(_backward(tx, tensors_in(given["tensors"]), given.get("grad_tensors", _NONE), given))
    elif called is torch.nn.utils.clip_grad_norm_:
        tx.push(_clip_norm(tx, arguments_of(called, args, kwargs)))
    elif called is torch.nn.utils.clip_grad_value_:
        given = arguments_of(called, args, kwargs)
        add_node(tx, effects.clip_values, _proxies(_leaves_in(tx, given["parameters"])), given["clip_value"].as_proxy())
        tx.push(_NONE)
    elif called is torch.nn.Module.zero_grad and owner is not None:
        given = arguments_of(called, [owner, *args], kwargs)
        tx.push(zero_gradients(tx, tensors_in(inline(tx, _parameters_of, owner)), given))
    else:
        original(tx, function, args, kwargs)


def _call_tensor_method(original: Any, tensor: Any, tx: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name == "retain_grad":
        raise DepartureError("it calls retain_grad()")
    if name == "__delattr__" and args[0].is_constant_match("grad", "_grad"):
        return _assign_gradient(tx, tensor, _NONE)
    if name != "backward":
        return original(tensor, tx, name, args, kwargs)
    given = arguments_of(torch.Tensor.backward, [tensor, *args], kwargs)
    return _backward(tx, [tensor], given.get("gradient", _NONE), given)


def _read_from_tensor(original: Any, tensor: Any, tx: Any, name: str) -> Any:
    return _read_gradient(tx, tensor) if name == "grad" else original(tensor, tx, name)


def _set_attribute(original: Any, builtin: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    name = attribute_set_on_tensor(builtin, args)
    if name in ("grad", "_grad"):
        return _assign_gradient(tx, args[0], args[2])
    if name == "data":
        return _assign_data(tx, args[0], args[2])
    return original(builtin, tx, args, kwargs)


def _assign_gradient(tx: Any, leaf: Any, gradient: Any) -> Any:
    if not (gradient.is_tensor() or gradient.is_constant_none()):
        raise DepartureError("it sets a .grad to something other than a tensor")
    known = _known(tx)
    known.note(example_of(leaf), gradient.is_tensor())
    if gradient.is_tensor():
        known.variables[id(example_of(leaf))] = gradient
    add_node(tx, effects.assign_gradient, leaf.as_proxy(), gradient.as_proxy())
    return _NONE


def _assign_data(tx: Any, tensor: Any, data: Any) -> Any:
    """As a moving average of weights does. The trace goes on with the old example, so the new one must look alike."""
    _known(tx)
    layouts = [(item.dtype, item.device, item.shape, item.stride()) for item in map(example_of, tensors_in(data))]
    own = example_of(tensors_in(tensor)[0])
    if not data.is_tensor() or layouts != [(own.dtype, own.device, own.shape, own.stride())] or not own.is_leaf:
        raise DepartureError("it assigns data of another type or layout to a tensor's .data")
    add_node(tx, effects.assign_data, tensor.as_proxy(), data.as_proxy())
    return _NONE


OVERRIDES: tuple[Override, ...] = (
    (InstructionTranslatorBase, "call_function", _call),
    (TensorVariable, "call_method", _call_tensor_method),
    (TensorVariable, READ_ATTRIBUTE, _read_from_tensor),
    (SETATTR_OWNER, "call_function", _set_attribute),
)

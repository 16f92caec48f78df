"""One traced call of a module, and copies of it."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._guards import TracingContext
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate
from torch.nn.attention import _cur_sdpa_kernel_backends
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from opweave.capture.dynamo.blocks.module_guards import ModuleGuards, MovedGuards, is_on_an_attribute
from opweave.capture.dynamo.blocks.mutations import Mutations, Watch
from opweave.capture.dynamo.blocks.reach import is_under
from opweave.capture.dynamo.blocks.values import (
    UnrepeatableError,
    kind_of,
    node_of,
    result_of,
    variable_for,
)
from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Args, Kwargs, is_in_subgraph
from opweave.capture.dynamo.faithful.failures import may_reject
from opweave.capture.dynamo.faithful.objects import can_be_guarded
from opweave.capture.dynamo.modes import ambient_modes
from opweave.capture.dynamo.selections import creates_a_size
from opweave.capture.places import PLACE, dotted_name, place_of_node, users_line
from opweave.ir.program import Place

Nodes = dict[Node, Node]


class Call:
    """A call that is about to be traced. Only calls of one `kind` can be alike. Raises `UnrepeatableError`."""

    def __init__(self, tx: Any, module: Any, args: Args, kwargs: Kwargs) -> None:
        if is_in_subgraph(tx) or not can_be_guarded(module.source) or tx.symbolic_torch_function_state.mode_stack:
            raise UnrepeatableError
        self.source, self._args, self._kwargs, self._output = module.source, args, kwargs, tx.output
        self.operands: list[Any] = []  # The tensors and symbolic sizes among the arguments.
        self._situation = self._situation_now(self.operands)
        self.kind: Any = type(module.value), tuple(_shapes_in(module.value)), self._situation
        self.layer = dotted_name(module.get_nn_module_stack_source().name)
        self.line = users_line((frame.filename, frame.lineno) for frame in TracingContext.extract_stack())
        self.node_before = next(iter(reversed(tx.output.graph.nodes)), None)

    def _situation_now(self, operands: list[Any]) -> Hashable:
        kinds = [kind_of(item, operands) for item in (*self._args, *self._kwargs.values())]
        examples = [id(node_of(operand).meta["example_value"]) for operand in operands]
        if any(operand in self._output.side_effects.store_attr_mutations for operand in operands):
            raise UnrepeatableError
        modes = ambient_modes(), torch.is_inference_mode_enabled(), *_cur_sdpa_kernel_backends()
        changes = notes_on(self._output, Mutations).state(self._output.side_effects)
        return *kinds, *self._kwargs, tuple(map(examples.index, examples)), modes, changes

    def has_changed_its_situation(self) -> bool:
        return self._situation_now([]) != self._situation


def _shapes_in(module: torch.nn.Module, depth: int = 3) -> Iterator[Any]:
    """Of its nearest weights, which tell most unlike blocks apart at once."""
    for weight in module._parameters.values():
        if weight is None:
            continue
        if is_lazy(weight) or weight.is_nested:
            raise UnrepeatableError
        yield weight.shape
    for child in module._modules.values():
        if child is not None and depth:
            yield from _shapes_in(child, depth - 1)


class Block:
    def __init__(self, tx: Any, call: Call, result: Any, watch: Watch) -> None:
        """Make it as soon as the call has been traced. Raises `UnrepeatableError`."""
        added = takewhile(lambda node: node is not call.node_before, reversed(tx.output.graph.nodes))
        self.call, self._result = call, result_of(result, tx.output.side_effects, watch.has_made)
        self._seen = watch.seen
        self._nodes = [node for node in added if node.op != "placeholder"][::-1]
        if call.has_changed_its_situation() or not all(map(_can_be_copied, self._nodes)):
            raise UnrepeatableError
        self._guards: ModuleGuards | None = None  # Worked out when a second call comes.
        self._fixed: set[Node] = set()  # Inputs that may also be reached in a way that all calls share.

    @property
    def seen_outside(self) -> list[Any]:
        assert self._guards is not None
        return self._guards.seen_outside

    def learn_from(self, tx: Any, earlier: "Block") -> bool:
        """Whether the two agree, so that this one may be copied. Raises `UnrepeatableError`."""
        if len(self._nodes) != len(earlier._nodes):
            return False
        self._guards = self._guards or ModuleGuards(tx, self.call.source, self._seen)
        moved = self._guards.moved_to(tx, earlier.call.source)
        inputs = self._inputs_for(tx, earlier.call, moved) if moved else None
        if inputs is None:
            return False
        counterparts = dict(zip(self._nodes, earlier._nodes, strict=True)) | inputs.nodes
        self._fixed = {own for own, other in inputs.nodes.items() if own is other}
        own = [_described(node, counterparts) for node in self._nodes], _replaced(self._result, counterparts)
        return own == ([_described(node, {}) for node in earlier._nodes], _replaced(earlier._result, {}))

    def _inputs_for(self, tx: Any, call: Call, moved: MovedGuards) -> "_Inputs | None":
        assert self._guards is not None
        pairs = list(zip(self.call.operands, call.operands, strict=True))
        if any(_may_have_other_attributes(tx, *pair) for pair in pairs):
            return None
        for source, tensor in self._guards.tensors.items():
            own = VariableBuilder(tx, source)(tensor)
            pairs.append((own, VariableBuilder(tx, moved.source_for(source))(moved.tensors[source])))
        inputs = _Inputs()
        return inputs if all(inputs.add(*pair) for pair in pairs) else None

    def copy_for(self, tx: Any, call: Call) -> Any:
        """The call's result. None if it may differ from this one, and then the graph has no new operator."""
        assert self._guards is not None
        moved = self._guards.moved_to(tx, call.source)
        inputs = self._inputs_for(tx, call, moved) if moved else None
        if moved is None or inputs is None or any(inputs.nodes[node] is not node for node in self._fixed):
            return None
        moved.install(tx)
        copies = dict(inputs.nodes)
        for node in self._nodes:
            copy = copies[node] = tx.output.graph.node_copy(node, lambda operand: copies.get(operand, operand))
            copy.meta[PLACE] = self._place_in(call, place_of_node(node))
            if any(map(torch.is_tensor, tree_leaves(node.meta["example_value"]))):
                del copy.meta["example_value"]  # Each tensor has a storage, a version and a history of its own.
                copy.meta["example_value"] = get_fake_value(copy, tx)
        variables = dict(inputs.variables)

        def tensor_for(node: Node) -> Any:
            if node not in variables:
                copy = copies.get(node, node)
                proxy = Proxy(copy, tx.output.current_tracer)
                variables[node] = wrap_fx_proxy(tx, proxy, example_value=copy.meta.pop("example_value"))
            return variables[node]

        return variable_for(self._result, tensor_for)

    def _place_in(self, call: Call, place: Place) -> Place:
        """In one of torch's own modules, the user's innermost line is the caller's."""
        own = self.call
        is_inside = place.layer.startswith(own.layer)
        layer = call.layer + place.layer.removeprefix(own.layer) if is_inside else place.layer
        return Place(layer, call.line if place.source == own.line else place.source)


class _Inputs:
    """What another call has in the place of each input of a block, by the block's node."""

    def __init__(self) -> None:
        self.nodes: Nodes = {}
        self.variables: dict[Node, Any] = {}
        self._taken: set[Node] = set()

    def add(self, own: Any, other: Any) -> bool:
        """False unless they are alike, and two are the same tensor in both calls or in neither."""
        if type(own) is not type(other):
            return False
        node, counterpart = node_of(own), node_of(other)
        if node in self.nodes or counterpart in self._taken:
            return self.nodes.get(node) is counterpart
        self.nodes[node], self.variables[node] = counterpart, other
        self._taken.add(counterpart)
        try:
            return not own.is_tensor() or kind_of(own, []) == kind_of(other, [])
        except UnrepeatableError:
            return False


def _may_have_other_attributes(tx: Any, own: Any, other: Any) -> bool:
    """Of two arguments. Only a tensor from before the trace can have attributes, which are guarded by its source."""
    if node_of(own) is node_of(other) or not own.is_tensor():
        return False
    if own.source is None:
        return other.source is not None
    return any(
        is_under(guard.name, own.source.name) and is_on_an_attribute(guard, own.source) for guard in tx.output.guards
    )


def _can_be_copied(node: Node) -> bool:
    """The other nodes switch a mode, call a subgraph, touch gradients, need a look at handlers, or make a size."""
    is_operator = node.op in ("call_function", "call_method") and "example_value" in node.meta
    is_ours = str(getattr(node.target, "__module__", "")).startswith("opweave")
    if not is_operator or is_ours or node.target is torch.autograd.grad:
        return False
    return not (may_reject(node) or creates_a_size(node))


def _described(node: Node, counterparts: Mapping[Node, Node]) -> Any:
    return node.op, node.target, _replaced((node.args, node.kwargs), counterparts)


def _replaced(values: Any, counterparts: Mapping[Node, Node]) -> Any:
    """Constants become text, which tells 1 from 1.0."""
    return map_aggregate(values, lambda item: counterparts.get(item, item) if isinstance(item, Node) else repr(item))

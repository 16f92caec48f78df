"""Pickles graphs, bytecode and programs. The user's own objects are never copied: the reader finds its own."""

import dataclasses
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import GlobalSource
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from opweave.capture.descriptions import UnstorableError
from opweave.capture.dynamo import effects
from opweave.capture.places import PLACE, place_of_node
from opweave.ir.sizes import Lengths, Size

_LARGEST_CONSTANT_BYTES = 1 << 20
_MAY_IMPORT = ("torch", "opweave", "sympy", "numpy")


class _Global(NamedTuple):
    """A name that Dynamo has made up. The reader gives it another."""

    name: str


@dataclasses.dataclass(frozen=True)
class _NodeAt:
    position: int


def dumps(value: Any, references: Mapping[int, Any] | None = None) -> bytes:
    """`references` has, by an object's id, what the reader is told in its place."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, references or {}).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise UnstorableError(f"another process could not find one of its objects ({str(error)[:120]})") from None
    return stream.getvalue()


def loads(content: bytes, find: Callable[[Any], Any] | None = None, renamed: Callable[[str], str] = str) -> Any:
    return _Unpickler(io.BytesIO(content), find, renamed).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, references: Mapping[int, Any]) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._references = references
        self._positions: dict[Node, int] = {}

    def reducer_override(self, value: Any) -> Any:
        """Unlike `persistent_id`, it is not asked about numbers, strings and plain containers."""
        kind = type(value)
        if id(value) in self._references:
            return _find, (self._references[id(value)],)
        if kind is _Global:
            return _renamed, (value.name,)
        if kind is GlobalSource:
            return GlobalSource, (_Global(value.global_name),)
        if issubclass(kind, Source):
            return kind, tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.init)
        if issubclass(kind, torch.Tensor):
            return _reduced_tensor(value)
        if issubclass(kind, Node | Graph | GraphModule):
            return self._reduced_graph_part(value)
        return _reduced_by_name(value)

    def _reduced_graph_part(self, value: Any) -> Any:
        if isinstance(value, GraphModule):
            users = [node for node in value.graph.nodes if node.op in ("get_attr", "call_module")]
            names = {node.target.partition(".")[0] for node in users}
            return _module_of, ({name: getattr(value, name) for name in names}, value.graph)
        graph = value if isinstance(value, Graph) else value.graph
        if isinstance(value, Graph) or value not in self._positions:
            self._positions.update((node, position) for position, node in enumerate(graph.nodes))
        if isinstance(value, Node):
            return _node_at, (graph, self._positions[value])
        return _graph_of, (list(map(self._row_of, graph.nodes)),)

    def _row_of(self, node: Node) -> tuple[Any, ...]:
        meta: dict[str, Any] = {PLACE: place_of_node(node)}
        if isinstance(example := node.meta.get("example_value"), FakeTensor):
            meta["example_value"] = example
        arguments = map_arg((node.args, node.kwargs), lambda operand: _NodeAt(self._positions[operand]))  # type: ignore[arg-type, return-value]
        return node.op, node.target, node.name, *arguments, meta


def _reduced_tensor(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, FakeTensor):
        return _example, ([size if type(size) is int else 2 for size in tensor.shape], tensor.dtype)
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.nbytes > _LARGEST_CONSTANT_BYTES:
        raise UnstorableError("it holds a tensor that no guard leads to")
    return NotImplemented


def _reduced_by_name(value: Any) -> Any:
    kind = type(value)
    if kind is effects.OptimizerKey:
        return effects.key_of, (effects.optimizers[value],)
    if kind is Size:
        return Size, (value.terms, value.lengths)
    if kind is Lengths:
        return Lengths, (value.values, list(value.conditions))
    if kind is CodeType:
        return _code_of, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
    if kind is torch._ops.OpOverload:
        return _operator, (value.namespace, value._opname, value._overloadname)
    if kind is torch._ops.OpOverloadPacket:
        return _operator, tuple(value._qualified_op_name.split("::"))
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return _operator, ("higher_order", value.name())
    if issubclass(kind, ModuleType) and sys.modules.get(name := value.__name__) is value:
        return _module_named, (name,)
    if kind is FunctionType and type(getattr(value, "_torchdynamo_orig_callable", None)) is partial:
        return torch.compiler.disable, (value._torchdynamo_orig_callable,)
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer | torch.Generator):
        raise UnstorableError(f"it holds a {kind.__name__} that no guard leads to")
    return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, find: Callable[[Any], Any] | None, renamed: Callable[[str], str]) -> None:
        super().__init__(stream)
        self._own: dict[str, Any] = {_find.__name__: find, _renamed.__name__: renamed}

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._own:
            return self._own[name]
        _module_named(module)
        return super().find_class(module, name)


def _find(_: Any) -> Any:
    """Stands for the reader's function, as does the next."""


def _renamed(_: str) -> Any:
    pass


def _module_named(name: str) -> ModuleType:
    """Importing one of the user's could have effects that the user's own code would not have had."""
    if name not in sys.modules and name.partition(".")[0] in _MAY_IMPORT:
        __import__(name)
    return sys.modules[name]


def _operator(*names: str) -> Any:
    found: Any = torch.ops
    for name in names:
        found = getattr(found, name)
    return found


def _code_of(content: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(content).replace(co_consts=constants)


def _example(sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device="meta")


def _graph_of(rows: list[tuple[Any, ...]]) -> Graph:
    graph = Graph()
    nodes: list[Node] = []

    def restored(item: Any) -> Any:
        return nodes[item.position] if type(item) is _NodeAt else item

    for kind, target, name, args, kwargs, meta in rows:
        nodes.append(graph.create_node(kind, target, *map_aggregate((args, kwargs), restored), name))
        nodes[-1].meta = meta
    vars(graph)["opweave_nodes"] = nodes
    return graph


def _node_at(graph: Graph, position: int) -> Node:
    return vars(graph)["opweave_nodes"][position]  # type: ignore[no-any-return]


def _module_of(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    root = torch.nn.Module()
    for name, value in attributes.items():
        setattr(root, name, value)
    return GraphModule(root, graph)

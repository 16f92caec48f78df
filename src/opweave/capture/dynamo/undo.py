"""Takes back a call that an operator has rejected, so that eager can repeat it with all of its Python.

Only graphs that would lose something have marks. Each call copies what they write before their last marked operator;
what comes after it waits for that operator in any case.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.optim import Optimizer

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.substitutes import graphs_in, name_of
from opweave.capture.dynamo.writes import calls_subgraph, storage_of, tensor_of, written_unseen
from opweave.capture.errors import UncapturableError
from opweave.capture.places import failure_of, place_of_node
from opweave.core.units import format_bytes

Run = Callable[..., Any]
_MARK = "opweave_undo"
_SMALL_BYTES = 32 << 20
_MOST_SHARE = 0.25  # Of the inputs' bytes.
_COPIES_FOR_AN_UPDATE = 3  # The parameter, and two moments.


class UndoneError(Exception):
    """The graph has left no trace, as after a rejected batch that is taken back. The function is to run plainly."""


class _Mark(NamedTuple):
    is_handled: bool
    written: frozenset[int]  # Storages.


def mark_for_undoing(node: Node, graph: Graph, is_handled: bool) -> None:
    """Call this while Dynamo traces. `graph` is the outermost one."""
    tensors = [tensor for other in graph.nodes if (tensor := tensor_of(other)) is not None]
    written = frozenset(storage_of(tensor) for tensor in tensors if not tensor.is_inference() and tensor._version)
    node.meta[_MARK] = _Mark(is_handled, written)


def has_handlers(module: GraphModule) -> bool:
    return any(node.meta[_MARK].is_handled for node in _marked(module))


def undo_for(module: GraphModule) -> "Undo | None":
    """Call this from a backend."""
    marked = list(_marked(module))
    return Undo(module, marked) if marked else None


class Undo:
    def __init__(self, module: GraphModule, marked: list[Node]) -> None:
        checks = [node for node in marked if node.graph is module.graph]
        if len(checks) < len(marked):
            checks += filter(calls_subgraph, module.graph.nodes)
        calls = [node for node in module.graph.nodes if node.op.startswith("call")]
        early = calls[: max(map(calls.index, checks), default=-1) + 1]
        steps = [node for node in early if node.target is effects.step]
        written = {storage for node in marked for storage in node.meta[_MARK].written}
        written.update(storage for node in early for storage in map(storage_of, written_unseen(node)))
        inputs = dict(enumerate(map(tensor_of, module.graph.find_nodes(op="placeholder"))))
        tensors = {position: tensor for position, tensor in inputs.items() if tensor is not None}
        self._places = {place_of_node(node)[:2] for node in checks}
        self._written = [position for position, tensor in tensors.items() if storage_of(tensor) in written]
        self._optimizers = list(dict.fromkeys(node.args[0] for node in steps))
        self._covers_updates = any(node.target is effects.backward for node in early)
        self._leaves = _with_changed_gradients(early, tensors)
        self._flags = list(tensors) if any(node.target is effects.require_gradient for node in early) else []
        updated = {tensor_of(parameter) for node in steps for parameter in node.all_input_nodes} - {None}
        copied_bytes = sum(size_bytes(tensors[position]) for position in (*self._written, *self._leaves))
        copied_bytes += (_COPIES_FOR_AN_UPDATE - 1) * sum(map(size_bytes, updated))
        if copied_bytes > max(_SMALL_BYTES, _MOST_SHARE * sum(map(size_bytes, tensors.values()))):
            raise UncapturableError(
                f"{name_of(marked[-1])}() may reject the batch, at {place_of_node(marked[-1])}. It is inside try, or "
                f"follows a change to a Python object, and taking the call back would need a copy of "
                f"{format_bytes(copied_bytes)}. Move the change to the end of the step"
            )

    def around(self, run: Run) -> Run:
        """The result may raise `UndoneError`."""

        def run_or_undo(*inputs: Any) -> Any:
            before = _Snapshot(
                [inputs[position] for position in self._written],
                [inputs[position] for position in self._leaves],
                [inputs[position] for position in self._flags],
                [effects.optimizers[key] for key in self._optimizers],
            )
            try:
                return run(*inputs)
            except Exception as error:
                failure = failure_of(error)
                if failure is None or failure.place[:2] not in self._places:
                    raise
                if failure.updates_began and not self._covers_updates:
                    raise
            before.restore()
            raise UndoneError

        return run_or_undo


class _Snapshot:
    def __init__(
        self,
        written: list[torch.Tensor],
        leaves: effects.Tensors,
        flagged: effects.Tensors,
        optimizers: list[Optimizer],
    ) -> None:
        self._random_state = torch.default_generator.get_state()
        self._gradients = [(leaf, leaf.grad) for leaf in leaves]
        self._flags = [(tensor, tensor.requires_grad) for tensor in flagged]
        self._states = [(each.state, {key: dict(entry) for key, entry in each.state.items()}) for each in optimizers]
        written += [gradient for _, gradient in self._gradients if gradient is not None]
        for _, state in self._states:
            written += [value for entry in state.values() for value in entry.values() if torch.is_tensor(value)]
        self._values = [(tensor, data := tensor.data, data.clone()) for tensor in written]

    def restore(self) -> None:
        torch.default_generator.set_state(self._random_state)
        for tensor, data, value in self._values:
            tensor.data = data.copy_(value)
        for leaf, gradient in self._gradients:
            leaf.grad = gradient
        for tensor, flag in self._flags:
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        for state, entries in self._states:
            for key in state.keys() - entries.keys():
                del state[key]


def _marked(module: GraphModule) -> Iterator[Node]:
    return (node for part in graphs_in(module) for node in part.graph.nodes if _MARK in node.meta)


def _with_changed_gradients(early: Sequence[Node], tensors: dict[int, torch.Tensor]) -> list[int]:
    """Without those whose gradients are zeroed before anything else, as the repeated call will do again."""
    zeroed: set[int] = set()
    for node in early:
        if node.target is effects.zero_gradients:
            zeroed.update(id(tensor_of(leaf)) for leaf in node.all_input_nodes)
        elif node.op == "call_function" and node.target in effects.ON_GRADIENTS:
            leaves = {at: tensor for at, tensor in tensors.items() if tensor.requires_grad and tensor.is_leaf}
            return [position for position, leaf in leaves.items() if id(leaf) not in zeroed]
    return []


def size_bytes(tensor: torch.Tensor) -> int:
    """Without a guard on a size that changes."""
    count: Any = tensor.numel()
    return int(count if type(count) is int else count.node.hint or 0) * tensor.itemsize

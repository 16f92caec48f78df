"""Moves what Python must do on every call out of Dynamo's graph, so that one recording serves any numbers.

    before:  arithmetic on the function's numbers, `requires_grad_()` on its inputs, its optimizers' new settings
    graph:   tensors only; a number that an operator takes has become an input without dimensions
    after:   `.item()`, and arithmetic on what that gave

A number that some operator cannot take as a tensor stays in the graph, and its value is part of the signature.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols

from opweave.capture import effects
from opweave.capture.substitutes import is_wrapped_float, name_of
from opweave.capture.tensor_forms import use_tensors_for_numbers

Run = Callable[..., Sequence[Any]]
Setting = tuple[int, int, str, Any]  # The arguments of `effects.configure`.
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CHECKS = frozenset({"_assert_scalar", "_check"})


class HostCode:
    def __init__(self, module: GraphModule) -> None:
        self._graph = graph = Graph()  # A copy: Dynamo still needs its own placeholders.
        graph.output(graph.graph_copy(module.graph, {}))
        self._outer = outer = Graph()
        run = outer.placeholder("run")
        self._copies = {node: outer.placeholder(f"input_{node.name}") for node in graph.find_nodes(op="placeholder")}
        self._numbers = {node for node in self._copies if is_wrapped_float(node) or _is_number(node)}
        self._varying = _without_lengths(self._numbers, graph)
        self._is_needed = bool(self._varying)
        self._move_arithmetic()
        if not effects.touches_gradients(module):
            self._move_requests_for_gradients()
        settings = self._moved_settings()
        use_tensors_for_numbers(graph, self._varying, self._new_input)
        body = outer.call_function(_run_configured)
        self._move_results(body)
        for node in reversed(list(graph.nodes)):
            is_kept_input = node.op == "placeholder" and node not in self._varying
            if node in self._numbers and not node.users and not is_kept_input:
                graph.erase_node(node)
        body.args = (run, settings, *map(self._copies.__getitem__, graph.find_nodes(op="placeholder")))
        self.module = GraphModule(module, graph) if self._is_needed else module

    def around(self, run: Run) -> Run:
        """`run` stands for `self.module`, and the result for the graph that Dynamo gave."""
        return partial(GraphModule(torch.nn.Module(), self._outer).forward, run) if self._is_needed else run

    def _move(self, node: Node) -> None:
        self._copies[node] = self._outer.create_node(
            node.op, node.target, *map_arg((node.args, node.kwargs), self._copies.__getitem__)
        )

    def _move_arithmetic(self) -> None:
        for node in self._graph.nodes:
            if node.op.startswith("call") and _is_python_work(node) and self._numbers.issuperset(node.all_input_nodes):
                self._move(node)
                self._numbers.add(node)
                if isinstance(_example(node), torch.SymFloat) or not self._varying.isdisjoint(node.all_input_nodes):
                    self._varying.add(node)
                    self._is_needed = True

    def _move_requests_for_gradients(self) -> None:
        """Only where nothing has been computed from the input yet."""
        unused = {id(_example(node)): node for node in self._graph.find_nodes(op="placeholder")}
        for node in list(self._graph.nodes):
            if node.target is effects.require_gradient and node.args[1] and id(_example(node.args[0])) in unused:
                self._outer.call_function(node.target, (self._copies[unused[id(_example(node.args[0]))]], True))
                self._graph.erase_node(node)
                self._is_needed = True
            elif not _is_number(node):
                for operand in node.all_input_nodes:
                    if _example(operand) is not _example(node):
                        unused.pop(id(_example(operand)), None)

    def _moved_settings(self) -> list[Any]:
        """An optimizer must have the same ones at each of its steps."""
        settings: dict[Any, Any] = {}
        stepped = set()
        for node in list(self._graph.nodes):
            if node.target is effects.step:
                stepped.add(node.args[0])
            elif node.target is effects.configure and self._numbers.issuperset(node.all_input_nodes):
                key, value = node.args[:3], node.args[3]
                if node.args[0] not in stepped or (key in settings and settings[key] == value):
                    settings[key] = value
                    self._graph.erase_node(node)
                    self._is_needed = True
        return [map_arg((*key, value), self._copies.__getitem__) for key, value in settings.items()]

    def _new_input(self, number: Any, dtype: torch.dtype) -> Node:
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            node = self._graph.placeholder(f"number_{len(self._copies)}")
        node.meta["example_value"] = _as_tensor(0, dtype)
        self._copies[node] = self._outer.call_function(_as_tensor, (map_arg(number, self._copies.__getitem__), dtype))
        return node

    def _move_results(self, body: Node) -> None:
        output, late = self._graph.output_node(), _after_items(self._graph)
        results: dict[Node, Node] = {}

        def outside(node: Node) -> Node:
            if node in late or node in self._numbers:
                return self._copies[node]
            if node not in results:
                results[node] = self._outer.call_function(operator.getitem, (body, len(results)))
            return results[node]

        for node in late:
            if node.target is effects.read_number:  # The tensor may be changed later in the graph.
                with self._graph.inserting_before(node):
                    copy = self._graph.call_function(_snapshot, node.args)
                copy.meta = {**node.meta, "example_value": None}
                node.args = (copy,)
            self._copies[node] = self._outer.create_node(
                node.op, node.target, *map_arg((node.args, node.kwargs), outside)
            )
        self._is_needed |= bool(late)
        if self._is_needed:
            self._outer.output(map_arg(output.args[0], outside))
            output.args = (tuple(results),)
        self._numbers.update(late)


def _after_items(graph: Graph) -> dict[Node, None]:
    """The calls of `.item()`, and Python's work on their results, in the graph's order."""
    late: dict[Node, None] = {}
    for node in graph.nodes:
        follows = any(operand in late for operand in node.all_input_nodes)
        if node.target is effects.read_number or (follows and node.op.startswith("call") and _is_python_work(node)):
            late[node] = None
    return late


def _without_lengths(numbers: set[Node], graph: Graph) -> set[Node]:
    tensors = [_example(node) for node in graph.find_nodes(op="placeholder") if node not in numbers]
    lengths = {symbol for tensor in tensors if isinstance(tensor, torch.Tensor) for symbol in free_symbols(tensor)}
    return {node for node in numbers if is_wrapped_float(node) or lengths.isdisjoint(free_symbols(_example(node)))}


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_number(node: Node) -> bool:
    return isinstance(_example(node), _SYMBOLS)


def _is_python_work(node: Node) -> bool:
    """Dynamo returns a float by way of a tensor."""
    returns_float = node.target is torch.scalar_tensor and all(user.op == "output" for user in node.users)
    return _is_number(node) or name_of(node) in _CHECKS or returns_float


def _as_tensor(number: float, dtype: torch.dtype) -> torch.Tensor:
    """An operator rounds too large a number to infinity, where making a float32 tensor of it would raise."""
    widest = torch.float64 if dtype.is_floating_point else dtype
    return torch.scalar_tensor(number, dtype=widest, device="cpu").to(dtype)


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _run_configured(run: Run, settings: Sequence[Setting], *inputs: Any) -> Sequence[Any]:
    """The old settings come back, since Dynamo's code may still read them before it makes the change for good."""
    if not settings:
        return run(*inputs)
    groups = [effects.optimizers[optimizer].param_groups[group] for optimizer, group, _, _ in settings]
    originals = [group.copy() for group in groups]
    for setting in settings:
        effects.configure(*setting)
    try:
        return run(*inputs)
    finally:
        for group, original in zip(groups, originals, strict=True):
            group.update(original)

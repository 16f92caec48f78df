"""Moves what Python must do before every call out of Dynamo's graph, so that one recording serves any numbers.

That is: making a tensor of each changing number, `requires_grad_()` on inputs, giving optimizers new settings, and
finding what a mask selects.
A number that some operator cannot take as a tensor stays in the graph, and its value is part of the signature.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.selections import Selections
from opweave.capture.dynamo.tensor_forms import use_tensors_for_numbers

Run = Callable[..., Sequence[Any]]


class HostCode:
    def __init__(self, module: GraphModule, numbers_are_inputs: bool, may_run_plainly: bool) -> None:
        """If the function `may_run_plainly` in the graph's place, this code can raise `UndoneError`."""
        self._graph = graph = Graph()  # A copy: Dynamo still needs its own placeholders.
        graph.output(graph.graph_copy(module.graph, {}))
        self._outer = outer = Graph()
        run = outer.placeholder("run")
        self._copies = {node: outer.placeholder(f"input_{node.name}") for node in graph.find_nodes(op="placeholder")}
        varying = _numbers_that_are_no_lengths(graph) if numbers_are_inputs else set()
        self._is_needed = bool(varying)
        self._move_requests_for_gradients()
        settings = self._moved_settings()
        if numbers_are_inputs and may_run_plainly:
            self._is_needed |= Selections(graph, outer, self._copies, self._new_input).replace_masks()
        use_tensors_for_numbers(graph, varying, self._input_for_number)
        for node in varying:
            if not node.users:
                graph.erase_node(node)
        inputs = [self._copies[node] for node in graph.find_nodes(op="placeholder")]
        outer.output(outer.call_function(effects.with_settings, (settings, run, *inputs)))
        self.module = GraphModule(module, graph) if self._is_needed else module
        del self._graph, self._copies

    def around(self, run: Run) -> Run:
        """`run` stands for `self.module`, and the result for the graph that Dynamo gave."""
        return partial(GraphModule(torch.nn.Module(), self._outer).forward, run) if self._is_needed else run

    def _move_requests_for_gradients(self) -> None:
        """Only where nothing has been computed from the input yet."""
        unused = {id(_example(node)): node for node in self._graph.find_nodes(op="placeholder")}
        for node in list(self._graph.nodes):
            if node.target is effects.require_gradient and node.args[1] and id(_example(node.args[0])) in unused:
                self._outer.call_function(node.target, (self._copies[unused[id(_example(node.args[0]))]], True))
                self._graph.erase_node(node)
                self._is_needed = True
            elif node.target in (effects.backward, effects.step):
                return
            elif not _is_number(node):
                for operand in node.all_input_nodes:
                    if _example(operand) is not _example(node):
                        unused.pop(id(_example(operand)), None)

    def _moved_settings(self) -> list[Any]:
        """Those of each optimizer that has the same ones at all its steps."""
        steps: dict[Any, list[Any]] = {}
        for node in self._graph.find_nodes(op="call_function", target=effects.step):
            steps.setdefault(node.args[0], []).append(node)
        moved: list[Any] = []
        for nodes in steps.values():
            settings = nodes[0].args[2]
            operands: list[Node] = []
            map_arg(settings, operands.append)
            are_known = all(operand in self._copies for operand in operands)
            if settings and are_known and all(node.args[2] == settings for node in nodes):
                moved += map_arg(settings, self._copies.__getitem__)
                self._is_needed = True
                for node in nodes:
                    node.update_arg(2, [])
        return moved

    def _new_input(self, outside: Node, example: Any) -> Node:
        with self._graph.inserting_after(self._graph.find_nodes(op="placeholder")[-1]):
            node = self._graph.placeholder(f"from_host_{len(self._copies)}")
        node.meta["example_value"], self._copies[node] = example, outside
        return node

    def _input_for_number(self, number: Any, dtype: torch.dtype) -> Node:
        outside = self._outer.call_function(_as_tensor, (map_arg(number, self._copies.__getitem__), dtype))
        return self._new_input(outside, _as_tensor(0, dtype))


def _numbers_that_are_no_lengths(graph: Graph) -> set[Node]:
    inputs = graph.find_nodes(op="placeholder")
    tensors = [_example(node) for node in inputs if isinstance(_example(node), torch.Tensor)]
    lengths = {symbol for tensor in tensors for symbol in free_symbols(tensor)}
    return {node for node in inputs if _is_number(node) and lengths.isdisjoint(free_symbols(_example(node)))}


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_number(node: Node) -> bool:
    return isinstance(_example(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _as_tensor(number: float, dtype: torch.dtype) -> torch.Tensor:
    """An operator rounds too large a number to infinity, where making a float32 tensor of it would raise."""
    widest = torch.float64 if dtype.is_floating_point else dtype
    return torch.scalar_tensor(number, dtype=widest, device="cpu").to(dtype)

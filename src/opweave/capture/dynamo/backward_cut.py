"""Cuts a graph in three round its one backward pass, for when a program cannot hold what follows that pass.

clear the gradients  |  forward and backward pass  |  the rest, such as clipping and the update
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.substitutes import name_of


class BackwardCut(NamedTuple):
    cleared: list[int]  # By position among the graph's inputs.
    forward: GraphModule  # It takes the graph's inputs. It returns what `rest` needs, and last the loss.
    rest: GraphModule  # It takes the graph's inputs, and then the outputs of `forward`.
    calls_in_rest: set[Any]  # Their targets, before any substitution.

    @property
    def used_by_rest(self) -> set[int]:
        """By position among its inputs."""
        inputs = self.rest.graph.find_nodes(op="placeholder")
        return {position for position, node in enumerate(inputs) if any(user.op != "output" for user in node.users)}

    def outputs_without_rest(self, values: Sequence[Any]) -> list[Any] | None:
        """The graph's outputs, from the inputs of `rest`. None if `rest` computes any of them."""
        given = dict(zip(self.rest.graph.find_nodes(op="placeholder"), values, strict=True))
        output = self.rest.graph.output_node()
        if not all(node in given for node in output.all_input_nodes):
            return None
        return list(map_arg(output.args[0], given.__getitem__))  # type: ignore[arg-type]


def cut_round_backward(module: GraphModule, substitutes: Mapping[Any, Callable[..., Any]]) -> BackwardCut | None:
    """None unless the first call on gradients, after clearing them, is a plain `loss.backward()`."""
    nodes, inputs = list(module.graph.nodes), module.graph.find_nodes(op="placeholder")
    backward = next((node for node in nodes if node.target is effects.backward), None)
    if backward is None or not _is_plain(backward):
        return None
    before = [node for node in nodes[: nodes.index(backward)] if node.op != "placeholder"]
    after = [node for node in nodes[nodes.index(backward) + 1 :] if node.op != "placeholder"]
    clearing = [node for node in before if node.target is effects.zero_gradients and node.args[1]]
    forward = [node for node in before if node not in clearing]
    cleared = [leaf for node in clearing for leaf in node.all_input_nodes]
    if any(node.target in effects.ON_GRADIENTS for node in forward) or not set(cleared) <= set(inputs):
        return None
    if any(node.target is effects.backward or name_of(node) in ("grad", "_exit_autocast") for node in after):
        return None
    loss: Node = backward.args[0][0]
    later = set(after)
    live = [*(node for node in forward if not later.isdisjoint(node.users)), loss]
    positions = {node: position for position, node in enumerate(inputs)}
    return BackwardCut(
        cleared=[positions[node] for node in cleared],
        forward=_module_of(module, inputs, forward, live, {}),
        rest=_module_of(module, [*inputs, *live], after[:-1], after[-1].args[0], substitutes),
        calls_in_rest={node.target for node in after if node.op.startswith("call")},
    )


def _is_plain(backward: Node) -> bool:
    losses: Any = backward.args[0]
    if len(losses) != 1 or any(backward.args[1:]):
        return False
    loss = losses[0].meta["example_value"]
    return all(type(size) is int and size == 1 for size in loss.shape) and not loss.is_complex()


def _module_of(
    root: GraphModule,
    inputs: Sequence[Node],
    body: Sequence[Node],
    outputs: Sequence[Node],
    substitutes: Mapping[Any, Callable[..., Any]],
) -> GraphModule:
    graph, copies = Graph(), {}
    for number, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{number}")
        copies[node].meta = dict(node.meta)
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].target = substitutes.get(node.target, node.target)
    graph.output(tuple(copies.get(node, node) for node in outputs))
    return GraphModule(root, graph)

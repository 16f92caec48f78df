"""Works out from a recording how a region joins the user's autograd graph.

A backward pass must reach just the inputs that eager's would. One that went further would run hooks for nothing, or
enter a graph that has been freed, as it would behind a recurrent state that the model detaches.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby
from operator import or_
from typing import Any, NamedTuple

import torch

from opweave.ir.program import Program, Ref


class Descent(NamedTuple):
    """Of an output that needs a gradient. Outputs are named by position."""

    output: int
    ancestors: tuple[int, ...]  # The nearest outputs that it was computed from.
    gates: tuple[int, ...]  # Those that it reaches, but not through an ancestor.
    final_after: int  # The last node of the traced graph that makes it or writes to it.


class Wiring(NamedTuple):
    # Groups of inputs that the same outputs reach. Hooks run in eager's order if the last group is served first.
    gates: tuple[tuple[int, ...], ...] = ()
    lineage: tuple[Descent, ...] = ()  # Oldest first. Empty if all outputs can be siblings, behind one gate.
    readers: tuple[int, ...] = ()  # By input: a bit for each output that depends on its values.


def wiring_of(
    outputs: Sequence[Any],
    leaves: Sequence[torch.Tensor],
    nodes: Sequence[Any],
    hook_order: Sequence[int],
    final_after: Callable[[int], int],
) -> Wiring:
    """`nodes` are autograd's, oldest first. It leaves `readers` empty."""
    edges = {
        (output.grad_fn, output.output_nr): position
        for position, output in enumerate(outputs)
        if isinstance(output, torch.Tensor) and output.grad_fn is not None
    }
    ancestors, reaching = _ancestors_of(edges, nodes), _outputs_reaching(edges, nodes, leaves)
    groups = [(bits, tuple(inputs)) for bits, inputs in groupby(reversed(hook_order), reaching.__getitem__)]
    gates = tuple(inputs for _, inputs in groups)
    everyone = sum(1 << position for position in ancestors)
    if not any(ancestors.values()) and all(bits == everyone for bits, _ in groups):
        return Wiring(gates)
    lineage = []
    for output, nearest in ancestors.items():
        earlier = sum(1 << ancestor for ancestor in nearest)
        own = tuple(gate for gate, (bits, _) in enumerate(groups) if bits >> output & 1 and not bits & earlier)
        lineage.append(Descent(output, nearest, own, final_after(output)))
    return Wiring(gates, tuple(lineage))


def _ancestors_of(edges: dict[tuple[Any, int], int], nodes: Sequence[Any]) -> dict[int, tuple[int, ...]]:
    """For each output that has a history, oldest first."""
    reached: dict[Any, set[int]] = {}
    for node in nodes:
        reached[node] = set()
        for edge in node.next_functions:
            reached[node] |= {edges[edge]} if edge in edges else reached.get(edge[0], set())
    in_order = sorted(edges, key=lambda edge: edge[0]._sequence_nr())
    return {edges[edge]: tuple(sorted(reached.get(edge[0], ()))) for edge in in_order}


def _outputs_reaching(
    edges: dict[tuple[Any, int], int], nodes: Sequence[Any], leaves: Sequence[torch.Tensor]
) -> list[int]:
    """By leaf: a bit for each output whose backward pass would come to it."""
    bits: dict[Any, int] = {}
    for (node, _), position in edges.items():
        bits[node] = bits.get(node, 0) | 1 << position
    for node in reversed(nodes):
        for earlier, _ in node.next_functions:
            bits[earlier] = bits.get(earlier, 0) | bits.get(node, 0)
    by_leaf = {id(node.variable): found for node, found in bits.items() if hasattr(node, "variable")}
    return [by_leaf.get(id(leaf), 0) for leaf in leaves]


def readers_of(forward: Program, outputs: Sequence[Any]) -> tuple[int, ...]:
    """See `Wiring`. `outputs` has a Ref for each tensor."""
    bits: dict[int, int] = {}
    for position, ref in enumerate(outputs):
        if type(ref) is Ref:
            bits[ref.buffer] = bits.get(ref.buffer, 0) | 1 << position
    for instruction in reversed(forward.instructions):
        made = [*instruction.writes, *(ref.buffer for ref in instruction.results if ref)]
        # What follows a draw or a custom operator may depend on it in ways that no buffer shows.
        readers = -1 if instruction.ordered else reduce(or_, (bits.get(buffer, 0) for buffer in made), 0)
        for ref in instruction.operands():
            bits[ref.buffer] = bits.get(ref.buffer, 0) | readers
    return tuple(bits.get(ref.buffer, 0) for ref in forward.inputs)

"""Divides a step's graph into layers: stretches of the forward pass, each with its part of the backward pass.

A layer begins where another module's parameters are first read. Operators without parameters stay with the layer
before them. A backward operator goes with its forward one, but never to a later layer than the operator before it,
so gradients only ever flow toward the first stage.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from opweave.core.graph import Graph
from opweave.planners.pipeline.problem import Layer

NO_LAYER = -1  # Of an update.


def assign_layers(graph: Graph, uncut: Sequence[tuple[int, int]] = ()) -> tuple[list[str], list[int]]:
    """The layers' names, and each operator's layer. No layer begins after the first of an `uncut` pair, up to its last.

    In a graph without operator types, such as a layer table, every change of `layer` begins one.
    """
    ops = graph.ops
    inside = [0] * (len(ops) + 1)
    for first, last in uncut:
        inside[first + 1] += 1
        inside[last + 1] -= 1
    typed = any(op.type and op.parameter_bytes for op in ops)
    names: list[str] = []
    layer_of = [NO_LAYER] * len(ops)
    by_origin: dict[int, int] = {}
    by_module: dict[str, list[int]] = {}
    has_parameters = False
    # Operators of one origin, such as a checkpointed block, stay together under the first weight that they read.
    first_reader = {op.origin: op for op in reversed(ops) if op.parameter_bytes and op.origin >= 0}
    for number, (op, joined) in enumerate(zip(ops, accumulate(inside), strict=False)):
        if op.phase != "forward":
            continue
        if op.origin < 0 or op.origin not in by_origin:
            reader = first_reader.get(op.origin, op)
            module = reader.layer or reader.colocate or reader.name
            if typed and reader.parameter_bytes and names and not has_parameters:
                names[-1] = module
            elif not names or ((reader.parameter_bytes or not typed) and module != names[-1] and not joined):
                names.append(module)
            has_parameters |= reader.parameter_bytes > 0
        layer_of[number] = by_origin[op.origin] = len(names) - 1
        by_module.setdefault(op.layer, []).append(len(names) - 1)
    by_origin.pop(-1, None)
    origins, ceiling = sorted(by_origin), len(names) - 1
    for number, op in enumerate(ops):
        if op.phase not in ("input_grad", "weight_grad"):
            continue
        if op.origin >= 0 and origins:  # A captured backward pass is in autograd's order.
            own = by_origin[origins[max(bisect_right(origins, op.origin) - 1, 0)]]
            layer_of[number] = ceiling = min(ceiling, own)
            continue
        feeding = [layer_of[other] for other in op.inputs if ops[other].phase in ("input_grad", "weight_grad")]
        latest, ran_in = min(feeding, default=len(names) - 1), by_module.get(op.layer, [])
        if not typed and not op.layer:  # Only the forward operators that it reads say where it belongs.
            ran_in = sorted(layer_of[other] for other in op.inputs if ops[other].phase == "forward")
        layer_of[number] = ran_in[position - 1] if (position := bisect_right(ran_in, latest)) else latest
    seen: Counter[str] = Counter()
    for number, name in enumerate(names):
        seen[name] += 1
        names[number] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return names, layer_of


def measure_layers(
    graph: Graph, seconds: Sequence[float], names: Sequence[str], layer_of: Sequence[int], bytes_per_weight: float = 0
) -> tuple[Layer, ...]:
    """Saved bytes are the outputs that the backward pass reads. `bytes_per_weight` makes parameters resident."""
    times = {phase: [0.0] * len(names) for phase in ("forward", "input_grad", "weight_grad")}
    crossing, saved, saved_for_weight, parameters = ([0] * (len(names) + 1) for _ in range(4))
    readers: list[list[int]] = [[] for _ in graph.ops]
    for number, op in enumerate(graph.ops):
        for source in op.inputs:
            readers[source].append(number)
    for op, op_s, layer, own_readers in zip(graph.ops, seconds, layer_of, readers, strict=True):
        if layer == NO_LAYER:
            continue
        times[op.phase][layer] += op_s
        parameters[layer] += op.parameter_bytes
        reach = {graph.ops[reader].phase: layer_of[reader] for reader in own_readers}  # The last reader of each phase.
        if op.phase == "forward":
            crossing[layer] += op.output_bytes
            crossing[reach.get("forward", layer)] -= op.output_bytes
            if reach.keys() & {"input_grad", "weight_grad"}:
                saved[reach.get("weight_grad", reach.get("input_grad", layer))] += op.output_bytes
        if "weight_grad" in reach and op.phase != "weight_grad":
            saved_for_weight[reach["weight_grad"]] += op.output_bytes
    sizes = zip(accumulate(crossing), saved, saved_for_weight, parameters, strict=True)
    return tuple(
        Layer(name, forward_s, input_s, weight_s, sent, kept, kept_for_weight, round(weights * bytes_per_weight))
        for name, forward_s, input_s, weight_s, (sent, kept, kept_for_weight, weights) in zip(
            names, *times.values(), sizes, strict=False
        )
    )

"""Finds a graph's weights, and the operators that first read each and complete its gradient."""

from collections import defaultdict
from collections.abc import Mapping

from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph, Weight
from opweave.formats.assemble import Workload
from opweave.formats.limits import MAX_QUANTITY

BACKWARD = ("input_grad", "weight_grad")


def weights_of(workload: Workload, position: Mapping[int, int]) -> list[Weight]:
    """`position` is each operator's turn in the step; updates have none."""
    graph = workload.graph
    if listed := workload.file.profile.weights:
        numbers = {op.name: number for number, op in enumerate(graph.ops)}
        for item in listed:
            if not {item.first_use, item.gradient} <= numbers.keys() or not 0 <= item.bytes <= MAX_QUANTITY:
                raise OpweaveError(f"The weight {item.name!r} names an unknown operator, or has an impossible size.")
        return [
            Weight(round(item.bytes), None, numbers[item.first_use], numbers[item.gradient], item.name)
            for item in listed
        ]
    related: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for number, op in enumerate(graph.ops):
        if op.phase != "forward":
            related["layer", op.layer].append(number)
            related["group", op.colocate].append(number)
    weights = []
    for number, op in enumerate(graph.ops):
        if op.parameter_bytes:
            group = related["group", op.colocate] if op.colocate else []
            layer = related["layer", op.layer] if op.layer else []
            feeding = _feeding_updates(graph, [*group, *graph.successors[number]])
            # Keras passes all gradients through one operator, so the scope tells which is this weight's.
            in_scope = [other for other in feeding if op.name.startswith(f"{graph.ops[other].layer}/")]
            choices = (in_scope, feeding, layer, group, graph.successors[number])
            gradient = next(
                (found for ops in choices if (found := _last_gradient(graph, ops, position)) is not None), None
            )
            weights.append(Weight(op.parameter_bytes, None, number, gradient, op.name))
    return weights


def _feeding_updates(graph: Graph, ops: list[int]) -> list[int]:
    """What the updates among them compute from. Adam's gradient comes by way of earlier writes to its moments."""
    wanted, seen = [op for op in ops if graph.ops[op].phase == "update"], set[int]()
    while wanted:
        op = graph.ops[wanted.pop()]
        writes = [earlier for earlier in op.after if not set(op.inputs).isdisjoint(graph.ops[earlier].inputs)]
        for source in {*op.inputs, *writes} - seen:
            seen.add(source)
            wanted += [source] * (graph.ops[source].phase == "update")
    return list(seen)


def _last_gradient(graph: Graph, ops: list[int], position: Mapping[int, int]) -> int | None:
    backward = [op for op in ops if graph.ops[op].phase in BACKWARD]
    return max(backward, key=lambda op: (graph.ops[op].phase == "weight_grad", position[op]), default=None)

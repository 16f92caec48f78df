"""Turn a GraphDef into operators: one for each node, with times estimated from shapes."""

from typing import Any

from opweave.core.errors import OpweaveError
from opweave.core.estimates import ESTIMATE_NOTE
from opweave.formats.records import FileInput, FileOp, GraphFile, Source
from opweave.formats.tensorflow.constraints import find_constraints
from opweave.formats.tensorflow.functions import inline_functions
from opweave.formats.tensorflow.layout_rules import GATHERS
from opweave.formats.tensorflow.nodes import SWITCHES, Output, TfNode, in_order
from opweave.formats.tensorflow.roles import find_phases, layer_of, outside_the_step
from opweave.formats.tensorflow.shapes import Shapes, infer_shapes
from opweave.formats.tensorflow.weights import Weights, find_weights
from opweave.formats.tensorflow.work import estimate_node_s


def read_graph(
    graph: Any, kind: str, trainable: frozenset[str] | None = None, unused_calls: frozenset[str] = frozenset()
) -> GraphFile:
    if not graph.node:
        raise OpweaveError(f"the TensorFlow {kind} has no nodes")
    inlined = inline_functions(graph, unused_calls)
    nodes, has_loops = in_order(inlined.nodes)
    shapes = infer_shapes(nodes)
    weights = find_weights(nodes, shapes, trainable)
    idle = outside_the_step(nodes, unused_calls)
    phases = find_phases(nodes, idle, weights)
    constraints = find_constraints(nodes, weights, idle)

    ops = []
    for node in inlined.nodes:
        op = _idle_op(node) if node.name in idle else _working_op(node, nodes, shapes, weights)
        op.phase = phases.get(op.name)
        op.layer = layer_of(node)
        op.colocate = constraints.groups.get(op.name, "")
        if op.name in constraints.kinds and isinstance(op.seconds, float):
            op.seconds = {constraints.kinds[op.name]: op.seconds}
        ops.append(op)

    notes = [ESTIMATE_NOTE]
    if shapes.assumed_sizes:
        notes.append("Sizes that the graph leaves open, such as the batch, are taken as 1.")
    read = {source for node in nodes.values() if node.name not in idle for source in node.inputs}
    unknown = sum(shapes.of(source).shape is None and not shapes.is_handle(source) for source in read)
    if unknown:
        notes.append(f"The shapes of {unknown:,} of {len(read):,} tensors are unknown; they count as empty.")
    if has_loops or inlined.counts["loops"]:
        notes.append("The graph has loops: their back edges are dropped, and each body counts once.")
    conditions = (nodes[node.inputs[-1][0]] for node in nodes.values() if node.op in SWITCHES and node.inputs)
    if inlined.counts["branches"] or any(condition.op != "LoopCond" for condition in conditions):
        notes.append("The graph has conditionals: every branch counts, though a step takes only one.")
    if constraints.overruled:
        notes.append(
            f"Colocation overrules the device kind that {len(constraints.overruled):,} of the nodes ask for, "
            f"as soft placement would; the first is {constraints.overruled[0]!r}."
        )
    counts = {"nodes": len(graph.node)}
    if inlined.counts:
        counts["inlined_nodes"] = len(nodes) - len(graph.node)
    return GraphFile(source=Source(kind=f"TensorFlow {kind}", times="estimated", counts=counts, notes=notes), ops=ops)


def _idle_op(node: TfNode) -> FileOp:
    """It keeps its edges, but in a step it neither works nor receives anything."""
    inputs: list[str | FileInput] = [FileInput(name, 0) for name in dict.fromkeys(name for name, _ in node.inputs)]
    return FileOp(name=node.name, seconds=0.0, type=node.op, inputs=inputs, after=list(dict.fromkeys(node.after)))


def _working_op(node: TfNode, nodes: dict[str, TfNode], shapes: Shapes, weights: Weights) -> FileOp:
    def sent_bytes(source: Output) -> int:
        return 0 if shapes.is_handle(source) else shapes.of(source).size_bytes

    # Both outputs of a Switch are the same tensor.
    sources = dict.fromkeys((name, 0 if nodes[name].op in SWITCHES else port) for name, port in node.inputs)
    inputs = [shapes.of(source) for source in node.inputs]
    is_lookup = node.op in GATHERS and bool(node.inputs) and weights.is_weight(node.inputs[0][0])
    size_bytes = shapes.of((node.name, 0)).size_bytes
    return FileOp(
        name=node.name,
        seconds=estimate_node_s(node, inputs, shapes.outputs[node.name], len(weights.touched.get(node.name, ()))),
        type="embedding" if is_lookup else node.op,
        inputs=[FileInput(name, sent_bytes((name, port))) if port else name for name, port in sources],
        after=list(dict.fromkeys(node.after)),
        output_bytes=sent_bytes((node.name, 0)),
        parameter_bytes=size_bytes if node.name in weights.parameters else 0,
        memory_bytes=size_bytes if node.is_variable else None,
    )

"""In a tf.function's own graph, the variables that it uses are only placeholders for handles."""

from collections.abc import Mapping, Sequence

from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.graph import read_graph
from opweave.formats.tensorflow.schemas import parse
from opweave.formats.tensorflow.tensors import FLOAT, RESOURCE


def read_function_graph(
    data: bytes,
    variables: Mapping[str, tuple[int, Sequence[int]]] | None = None,
    trainable: frozenset[str] | None = None,
) -> GraphFile:
    """`variables` has the type and shape behind each placeholder. Without it, every handle is some variable's."""
    graph = parse("GraphDef", data)
    for node in graph.node:
        is_handle = node.op == "Placeholder" and node.attr["dtype"].type == RESOURCE
        if is_handle and (variables is None or node.name in variables):
            node.op = "VarHandleOp"
            node.attr["dtype"].type, sizes = variables[node.name] if variables else (FLOAT, ())
            node.attr["shape"].shape.Clear()
            for size in sizes:
                node.attr["shape"].shape.dim.add(size=size)
    return read_graph(graph, "function", trainable)

"""The average width of the graph that a probe recorded."""

import os
from collections.abc import Mapping

from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph, Op
from opweave.planners.width import average_width


def width_of(ops: list[tuple[str, list[int]]] | None, graphs: Mapping[str, str], stream: str | None) -> float | str:
    """From TensorFlow's graph files by stream, or else PyTorch's operators. A text says why it is unknown."""
    if graphs:
        from opweave.formats.assemble import assemble
        from opweave.formats.opening import read_bytes
        from opweave.formats.tensorflow.captures import read_function_graph

        try:
            path = graphs.get(stream or "") or max(graphs.values(), key=os.path.getsize)
            return average_width(assemble(read_function_graph(read_bytes(path))).graph)
        except OpweaveError as error:
            return str(error).rstrip(".")
    if ops:
        return average_width(Graph(tuple(Op("", kind, inputs=tuple(inputs)) for kind, inputs in ops)))
    return "no graph was seen"

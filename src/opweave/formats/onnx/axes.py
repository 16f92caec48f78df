"""Gives an ONNX model's dynamic axes their sizes."""

from collections.abc import Iterator, Mapping

import onnx

from opweave.core.errors import OpweaveError
from opweave.formats.onnx.structure import bodies


def size_axes(graph: onnx.GraphProto, sizes: Mapping[str, int]) -> list[str]:
    """Returns the inputs' axes that stay open. One without a name is called after its input, such as `images.0`."""
    for value in graph.input:
        for position, axis in enumerate(value.type.tensor_type.shape.dim):
            if not axis.dim_param and not (axis.HasField("dim_value") and axis.dim_value >= 0):
                axis.dim_param = f"{value.name}.{position}"
    names = dict.fromkeys(axis.dim_param for value in graph.input for axis in value.type.tensor_type.shape.dim)
    names.pop("", None)
    for name in sizes:
        if name not in names:
            known = f"Its dynamic axes are {', '.join(map(repr, names))}." if names else "All its sizes are fixed."
            raise OpweaveError(f"--shape names {name!r}, but no input has that axis. {known}")
    for axis in _axes_in(graph):
        if axis.dim_param in sizes:
            axis.dim_value = sizes[axis.dim_param]
    return [name for name in names if name not in sizes]


def _axes_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield from value.type.tensor_type.shape.dim
    for node in graph.node:
        for body in bodies(node):
            yield from _axes_in(body)

"""Read any of TensorFlow's protobuf files."""

from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.detect import binary_kind, text_kind
from opweave.formats.tensorflow.graph import read_graph
from opweave.formats.tensorflow.schemas import parse


def read_tensorflow_proto(data: bytes) -> GraphFile:
    kind = text_kind(data) or binary_kind(data)
    if kind is None:
        raise OpweaveError("this is not a TensorFlow GraphDef, MetaGraph, SavedModel, RunMetadata or event file")
    message = parse(kind, data, is_text=text_kind(data) is not None)
    return read_graph(message if kind == "GraphDef" else message.graph_def, kind)

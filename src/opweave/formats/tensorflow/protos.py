"""Read any of TensorFlow's protobuf files."""

from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.detect import binary_kind, text_kind
from opweave.formats.tensorflow.events import read_events
from opweave.formats.tensorflow.graph import read_graph
from opweave.formats.tensorflow.meta_graph import read_meta_graph, read_saved_model
from opweave.formats.tensorflow.run_metadata import graphs_in, step_from
from opweave.formats.tensorflow.runs import read_steps
from opweave.formats.tensorflow.schemas import parse


def read_tensorflow_proto(data: bytes) -> GraphFile:
    binary = binary_kind(data)
    kind = binary or text_kind(data)
    if kind is None:
        raise OpweaveError("this is not a TensorFlow GraphDef, MetaGraph, SavedModel, RunMetadata or event file")
    if kind == "event file":
        return read_events(data)
    message = parse(kind, data, is_text=binary is None)
    if kind == "SavedModel":
        return read_saved_model(message)
    if kind == "RunMetadata":
        return _read_run_metadata(message)
    return read_meta_graph(message, kind) if kind == "MetaGraph" else read_graph(message, kind)


def _read_run_metadata(run_metadata: Any) -> GraphFile:
    step, graphs = step_from(run_metadata), graphs_in(run_metadata)
    if graphs and not step.executions:
        return read_graph(max(graphs, key=lambda graph: graph.ByteSize()), "RunMetadata")
    return read_steps([step], "RunMetadata")

"""MetaGraphs and SavedModels: a graph, with a list of what is trainable and the signatures that call it."""

from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.functions import CALLS
from opweave.formats.tensorflow.graph import read_graph
from opweave.formats.tensorflow.nodes import parse_output
from opweave.formats.tensorflow.schemas import parse


def read_saved_model(saved_model: Any) -> GraphFile:
    if not saved_model.meta_graphs:
        raise OpweaveError("the TensorFlow SavedModel holds no MetaGraph")
    first = saved_model.meta_graphs[0]
    result = read_meta_graph(first, "SavedModel")
    if len(saved_model.meta_graphs) > 1:
        tags = list(first.meta_info_def.tags)
        result.source.notes.append(f"Of {len(saved_model.meta_graphs)} MetaGraphs, the first is read, tagged {tags}.")
    return result


def read_meta_graph(meta_graph: Any, kind: str) -> GraphFile:
    graph = meta_graph.graph_def
    read = {parse_output(text)[0] for node in graph.node for text in node.input}
    last_calls = {node.name for node in graph.node if node.op in CALLS} - read
    calls = {
        key: {parse_output(output.name)[0] for output in signature.outputs.values()} & last_calls
        for key, signature in meta_graph.signature_def.items()
        if not key.startswith("__")
    }
    # Each signature of a TensorFlow 2 model calls its own copy of the model, and a step runs only one.
    chosen = min(calls, key=lambda key: (key != "serving_default", key), default="")
    unused_calls = frozenset(name for key in calls for name in calls[key] - calls[chosen])
    result = read_graph(graph, kind, _trainable(meta_graph), unused_calls)
    if calls.get(chosen) and meta_graph.HasField("object_graph_def"):
        # A checkpoint also holds variables that the model never reads: spare copies, an optimizer's state.
        passed = {parse_output(text)[0] for node in graph.node if node.name in calls[chosen] for text in node.input}
        for op in result.ops:
            if op.type == "VarHandleOp" and op.name not in passed:
                op.parameter_bytes = 0
    if unused_calls:
        result.source.notes.append(f"Of {len(calls)} signatures, only {chosen!r} counts.")
    elif not calls and meta_graph.HasField("object_graph_def"):
        result.source.notes.append("The model was saved without a signature, so its graph only holds its variables.")
    return result


def _trainable(meta_graph: Any) -> frozenset[str] | None:
    if "trainable_variables" not in meta_graph.collection_def:
        return None
    collection = meta_graph.collection_def["trainable_variables"]
    names = [parse("variable", content).variable_name for content in collection.bytes_list.value]
    return frozenset(parse_output(name)[0] for name in [*names, *collection.node_list.value]) or None

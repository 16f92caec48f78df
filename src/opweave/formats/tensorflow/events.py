"""TensorBoard's event files: the last graph in one, costed by the traced steps that it holds."""

from collections.abc import Iterator
from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.detect import is_record_header
from opweave.formats.tensorflow.graph import read_graph
from opweave.formats.tensorflow.meta_graph import read_meta_graph
from opweave.formats.tensorflow.run_metadata import graphs_in, step_from
from opweave.formats.tensorflow.runs import read_steps
from opweave.formats.tensorflow.schemas import parse
from opweave.formats.with_costs import with_costs

_KIND = "event file"
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4


def read_events(data: bytes) -> GraphFile:
    graph, meta_graph, runs = None, None, []
    for record in _records(data):
        event = parse("event", record)
        if event.graph_def:
            graph, meta_graph = parse("GraphDef", event.graph_def), None
        elif event.meta_graph_def:
            meta_graph = parse("MetaGraph", event.meta_graph_def)
        elif event.tagged_run_metadata.run_metadata:
            runs.append(parse("RunMetadata", event.tagged_run_metadata.run_metadata))
        for plugin, content in _summaries(event):
            if plugin.startswith("graph_run_metadata"):  # From `tf.summary.trace_export`.
                runs.append(parse("RunMetadata", content))
                graph = max(graphs_in(runs[-1]), key=lambda traced: traced.ByteSize(), default=graph)

    steps = [step for step in map(step_from, runs) if step.executions]
    costs = read_steps(steps, _KIND) if steps else None
    if meta_graph is not None and meta_graph.graph_def.node:
        result = read_meta_graph(meta_graph, _KIND)
    elif graph is not None:
        result = read_graph(graph, _KIND)
    elif costs is not None:
        return costs
    else:
        raise OpweaveError("the TensorFlow event file holds neither a graph nor a traced step")
    return result if costs is None else with_costs(result, costs)


def _summaries(event: Any) -> Iterator[tuple[str, bytes]]:
    for value in event.summary.value:
        if value.tensor.string_val:
            yield str(value.metadata.plugin_data.plugin_name), value.tensor.string_val[0]


def _records(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        start = at + _HEADER_BYTES
        end = start + int.from_bytes(data[at : at + 8], "little")
        if start <= len(data) and not is_record_header(data[at:start]):
            raise OpweaveError(f"the TensorFlow event file is damaged at byte {at:,}")
        if end + _CHECKSUM_BYTES > len(data):
            raise OpweaveError(f"the TensorFlow event file is truncated in the record at byte {at:,}")
        yield data[start:end]
        at = end + _CHECKSUM_BYTES

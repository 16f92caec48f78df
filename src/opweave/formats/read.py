"""Opens any graph or trace. The reader is chosen by content, never by the file's name."""

import re
from pathlib import Path

from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.formats.assemble import Workload, assemble
from opweave.formats.chrome_trace import TRACE_FORMAT
from opweave.formats.graph_reader import read_graph_file
from opweave.formats.layer_table import is_layer_table, read_layer_table
from opweave.formats.onnx.model import is_onnx, read_onnx
from opweave.formats.opening import blamed_on, read_bytes
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.detect import is_tensorflow_proto
from opweave.formats.tensorflow.protos import read_tensorflow_proto
from opweave.formats.tensorflow.timeline import is_tensorflow_timeline, read_tensorflow_timeline
from opweave.formats.text import decode_text
from opweave.formats.torch_trace.reader import read_torch_trace
from opweave.formats.with_costs import with_costs
from opweave.machine.collector import collector_paused

_JSON_START = re.compile(rb'\s*(\{\s*["}\']|\{\s*$|\[\s*[\[\]{])')
_TRACE_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_OWN_FORMAT = re.compile(rb'"format"\s*:\s*"(opweave-[\w-]+)"')
_XPLANE_START = re.compile(rb"\n.{1,16}?\x12.(/host:|/device:|Task Environment)", re.DOTALL)
_XPLANE = (
    "an XPlane profile, which has no graph. Record the step with opweave.save_tensorflow_profile(), and name its file"
)
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive (a checkpoint, a Keras model or a workbook). Save a profile or a trace, or a CSV",
    b"\x89HDF": "an HDF5 file. Export the model as a SavedModel",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
}


def read_graph(path: FilePath, costs_path: FilePath | None = None) -> Workload:
    """`costs_path` is a trace whose measured times replace the graph's own."""
    with collector_paused():  # Reading makes millions of objects and no cycles.
        with blamed_on(path):
            file = _read(Path(path))
        if costs_path is not None:
            with blamed_on(costs_path):
                file = with_costs(file, assemble(_read(Path(costs_path))).file)
        with blamed_on(path):
            return assemble(file)


def _read(path: Path) -> GraphFile:
    if path.is_dir():
        inside = [path / name for name in ("saved_model.pb", "saved_model.pbtxt") if (path / name).is_file()]
        if not inside and any(path.glob("plugins/profile/*/*.xplane.pb")):
            raise OpweaveError(f"This folder holds {_XPLANE}.")
        if not inside:
            raise OpweaveError("This is a folder with no saved_model.pb in it. Name a file.")
        path = inside[0]
    return parse_graph(read_bytes(path))


def parse_graph(data: bytes) -> GraphFile:
    for magic, description in _ARCHIVES.items():
        if data.startswith(magic):
            raise OpweaveError(f"This is {description}.")
    if _XPLANE_START.match(data):
        raise OpweaveError(f"This is {_XPLANE}.")
    if _JSON_START.match(data) and b"\0" not in data[:4] and data.isascii():  # Spares a large trace two copies.
        return _parse_json(data)
    text = decode_text(data)
    if text is not None:
        utf8 = text.encode(errors="replace")
        if _JSON_START.match(utf8) or _OWN_FORMAT.search(utf8, 0, 200):
            return _parse_json(utf8)
        if is_tensorflow_proto(utf8):
            return read_tensorflow_proto(utf8)
    if is_onnx(data):
        return read_onnx(data)
    if is_tensorflow_proto(data):
        return read_tensorflow_proto(data)
    if text is not None and is_layer_table(text):
        return read_layer_table(text)
    raise OpweaveError(
        "This is none of the formats that opweave reads: a graph file, a layer table, a PyTorch profiler trace, "
        "a TensorFlow graph or trace, or an ONNX model."
    )


def _parse_json(data: bytes) -> GraphFile:
    if own := _OWN_FORMAT.search(data, 0, 200):
        if own[1].decode() == TRACE_FORMAT:
            raise OpweaveError("This trace is for viewing in Perfetto, and has no edges. Open the profile instead.")
    elif data[:200].lstrip().startswith(b"[") or _TRACE_EVENTS.search(data):
        return read_tensorflow_timeline(data) if is_tensorflow_timeline(data) else read_torch_trace(data)
    return read_graph_file(data)

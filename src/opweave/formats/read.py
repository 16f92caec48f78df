"""Opens any graph or trace. The reader is chosen by content, never by the file's name."""

import re
from pathlib import Path

from opweave.core.decoder import Decoder
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.formats.assemble import Workload, assemble
from opweave.formats.chrome_trace import TRACE_FORMAT
from opweave.formats.graph_reader import parse_json, read_graph_file
from opweave.formats.layer_table import is_layer_table, read_layer_table
from opweave.formats.model_config import read_model_config
from opweave.formats.onnx.model import ONNX_KIND, Axes, is_onnx, read_onnx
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
_CONFIG_KEY = re.compile(rb'"(model_type|architectures|hidden_size|transformers_version)"\s*:')
_XPLANE_START = re.compile(rb"\n.{1,16}?\x12.(/host:|/device:|Task Environment)", re.DOTALL)
_XPLANE = (
    "an XPlane profile, which has no graph. Record the step with opweave.save_tensorflow_profile(), and name its file"
)
_FILES_OF_A_FOLDER = ("saved_model.pb", "saved_model.pbtxt", "config.json")
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive (a checkpoint, a Keras model or a workbook). Save a profile or a trace, or a CSV",
    b"\x89HDF": "an HDF5 file. Export the model as a SavedModel",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
}


def read_model(path: FilePath, costs_path: FilePath | None = None, axes: Axes | None = None) -> Workload | Decoder:
    """`costs_path` is a trace whose measured times replace the graph's own. `axes` sizes an ONNX model's."""
    with collector_paused():  # Reading makes millions of objects and no cycles.
        with blamed_on(path):
            file = _read(Path(path), axes)
            if axes and (isinstance(file, Decoder) or file.source.kind != ONNX_KIND):
                raise OpweaveError("--shape sizes the dynamic axes of an ONNX model, and this is not one.")
            if isinstance(file, Decoder):
                if costs_path is not None:
                    raise OpweaveError("A config has no operators for --costs to time. Use --calibration instead.")
                return file
        if costs_path is not None:
            costs = read_graph(costs_path).file
            with blamed_on(costs_path):
                file = with_costs(file, costs)
        with blamed_on(path):
            return assemble(file)


def read_graph(path: FilePath, costs_path: FilePath | None = None, axes: Axes | None = None) -> Workload:
    if isinstance(model := read_model(path, costs_path, axes), Decoder):
        with blamed_on(path):
            raise OpweaveError("This is a model's config, not a graph. opweave inspect --output turns it into one.")
    return model


def _read(path: Path, axes: Axes | None) -> GraphFile | Decoder:
    if path.is_dir():
        inside = [path / name for name in _FILES_OF_A_FOLDER if (path / name).is_file()]
        if not inside and any(path.glob("plugins/profile/*/*.xplane.pb")):
            raise OpweaveError(f"This folder holds {_XPLANE}.")
        if not inside:
            raise OpweaveError("This is a folder with no saved_model.pb or config.json in it. Name a file.")
        path = inside[0]
    return parse_graph(read_bytes(path), axes)


def parse_graph(data: bytes, axes: Axes | None = None) -> GraphFile | Decoder:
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
        return read_onnx(data, axes)
    if is_tensorflow_proto(data):
        return read_tensorflow_proto(data)
    if text is not None and is_layer_table(text):
        return read_layer_table(text)
    raise OpweaveError(
        "This is none of the formats that opweave reads: a graph file, a layer table, a PyTorch profiler trace, "
        "a TensorFlow graph or trace, an ONNX model, or a Hugging Face config.json."
    )


def _parse_json(data: bytes) -> GraphFile | Decoder:
    if own := _OWN_FORMAT.search(data, 0, 200):
        if own[1].decode() == TRACE_FORMAT:
            raise OpweaveError("This trace is for viewing in Perfetto, and has no edges. Open the profile instead.")
    elif data[:200].lstrip().startswith(b"[") or _TRACE_EVENTS.search(data):
        return read_tensorflow_timeline(data) if is_tensorflow_timeline(data) else read_torch_trace(data)
    elif _CONFIG_KEY.search(data) and "ops" not in (document := parse_json(data)):
        return read_model_config(document)
    return read_graph_file(data)

"""Tell TensorFlow's protobuf files apart by their first fields, without protobuf.

Protobuf has no magic number, and one message often parses as another. So this follows the first fields down to
something that only one format has there. Fields may be cut short, so a truncated file is still recognised.
"""

import re
from typing import Literal

from opweave.formats.varint import read_varint

Kind = Literal["GraphDef", "MetaGraph", "SavedModel", "RunMetadata", "event file"]

_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s++|#[^\n]*+)*+(\w++)\s*+(?::\s*+\d|:?\s*+\[?\s*+[{<])")
_KIND_BY_FIELD: dict[bytes, Kind] = {
    **dict.fromkeys((b"node", b"library", b"versions"), "GraphDef"),
    **dict.fromkeys((b"meta_info_def", b"graph_def"), "MetaGraph"),
    **dict.fromkeys((b"saved_model_schema_version", b"meta_graphs"), "SavedModel"),
    **dict.fromkeys((b"step_stats", b"cost_graph", b"partition_graphs", b"function_graphs"), "RunMetadata"),
}
_NAME = re.compile(rb"[^\x00-\x1f]+")
_OP = re.compile(rb"[A-Za-z_][\w>.-]*")
_DEVICE = re.compile(rb"/?(job|device|host|cpu|gpu):", re.IGNORECASE)
_ABSENT = memoryview(b"")


def is_tensorflow_proto(data: bytes) -> bool:
    return (binary_kind(data) or text_kind(data)) is not None


def text_kind(data: bytes) -> Kind | None:
    start = _TEXT_START.match(data)
    return _KIND_BY_FIELD.get(start[1]) if start else None


def binary_kind(data: bytes) -> Kind | None:
    message = memoryview(data)
    if is_record_header(data[:12]):
        return "event file"
    if _is_graph(message):
        return "GraphDef"
    if _DEVICE.match(_field(message, 1, 1, 1)) or _is_graph(_field(message, 3)) or _is_graph(_field(message, 4, 1)):
        return "RunMetadata"
    if _is_meta_graph(message):
        return "MetaGraph"
    return "SavedModel" if _is_meta_graph(_field(message, 2)) else None


def is_record_header(header: bytes) -> bool:
    """A TFRecord opens with its length in 8 bytes, then the masked CRC-32C of those."""
    crc = 0xFFFFFFFF
    for byte in header[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return header[8:] == (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _is_graph(message: memoryview) -> bool:
    return bool(_NAME.fullmatch(_field(message, 1, 1)) and _OP.fullmatch(_field(message, 1, 2)))


def _is_meta_graph(message: memoryview) -> bool:
    """It has a graph, or before that a list of the operator types used."""
    return _is_graph(_field(message, 2)) or bool(_OP.fullmatch(_field(message, 1, 2, 1, 1)))


def _field(message: memoryview, *path: int) -> memoryview:
    for number in path:
        message = _child(message, number)
    return message


def _child(message: memoryview, number: int) -> memoryview:
    """The first length-delimited field of that number, if it is among the first few."""
    at = 0
    for _ in range(8):
        tag, at = read_varint(message, at)
        if tag < 8 or tag & 7 not in (0, 2):
            break
        value, at = read_varint(message, at)
        if tag == number << 3 | 2:
            return message[at : at + value]
        at += value if tag & 7 == 2 else 0
    return _ABSENT

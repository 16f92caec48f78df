"""Recognising and opening an ONNX model. `graph` holds the reading itself, and needs the extra."""

from collections.abc import Mapping

import msgspec

from opweave.core.errors import OpweaveError
from opweave.formats.onnx.isolation import run_isolated
from opweave.formats.records import GraphFile
from opweave.formats.varint import read_varint

ONNX_KIND = "ONNX model"
Axes = Mapping[str, int]  # The sizes of dynamic axes, by name.
_VARINT, _SIZED = 0, 2
_GRAPH_FIELD = 7
_WIRE_TYPES = {5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), _SIZED)  # Of ModelProto's later fields.
_MAX_IR_VERSION = 100
_BASE_MEMORY_BYTES, _BASE_LIMIT_S = 4 * 2**30, 120


def is_onnx(data: bytes) -> bool:
    """True if the data starts with an IR version, and only a model's fields follow until its graph or the end."""
    if len(data) < 2 or data[0] != 0x08 or not 1 <= data[1] <= _MAX_IR_VERSION:
        return False
    position = 2
    for _ in range(1000):
        if position >= len(data):
            return data[1] > 1  # A SavedModel starts as IR version 1 does, but never has the graph's field.
        tag, position = read_varint(data, position)
        field, wire_type = tag >> 3, tag & 7
        if _WIRE_TYPES.get(field) != wire_type:
            return False
        if field == _GRAPH_FIELD:
            return True
        value, position = read_varint(data, position)
        position += value if wire_type == _SIZED else 0
    return False


def read_onnx(data: bytes, axes: Axes | None = None) -> GraphFile:
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise OpweaveError('this is an ONNX model, which needs an extra: pip install "opweave[onnx]".') from None
    from opweave.formats.onnx.graph import read_model

    def answer() -> bytes:
        try:
            return msgspec.msgpack.encode(read_model(data, axes or {}))
        except OpweaveError as error:
            return msgspec.msgpack.encode(str(error))
        except Exception as error:  # Any field of a damaged model can hold anything.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            return msgspec.msgpack.encode(f"the ONNX model is damaged ({cause}): export it again.")

    # The onnx package's native code trusts the model: it can divide by zero, read out of bounds or exhaust memory.
    encoded = run_isolated(answer, _BASE_MEMORY_BYTES + 8 * len(data), _BASE_LIMIT_S + len(data) // 2**20)
    if encoded is None:
        raise OpweaveError(
            "the ONNX model is damaged, as working out its shapes crashed or ran out of memory or time: "
            "export it again."
        )
    try:
        result: GraphFile | str = msgspec.msgpack.decode(encoded, type=GraphFile | str)
    except msgspec.ValidationError:  # Protobuf gives bytes for a string that is not UTF-8.
        raise OpweaveError("the ONNX model is damaged, as a name in it is not text: export it again.") from None
    if isinstance(result, str):
        raise OpweaveError(result)
    return result

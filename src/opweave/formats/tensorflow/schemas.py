"""Parse bytes with TensorFlow's protobuf schemas, which the tensorboard package carries."""

import re
from functools import cache
from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.limits import MAX_NESTING

# Strings and comments are matched so that the brackets inside them are not counted.
_BRACKETS = re.compile(rb"""([{<])|([}>])|"(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?|#[^\n]*+""")


def parse(kind: str, data: bytes, is_text: bool = False) -> Any:
    try:
        message = _message_classes()[kind]()
    except ImportError:
        raise OpweaveError(
            'reading TensorFlow\'s protobuf files needs their schemas: pip install "opweave[tensorboard]"'
        ) from None
    from google.protobuf import text_format
    from google.protobuf.message import DecodeError

    try:
        if is_text:
            _check_nesting(kind, data)
            text_format.Merge(data.decode("utf-8-sig"), message, allow_unknown_field=True)
        else:
            message.ParseFromString(data)
    except DecodeError:
        raise OpweaveError(f"the TensorFlow {kind} is truncated, damaged or nested too deeply") from None
    except text_format.ParseError as error:
        place = f" at line {error.GetLine()}" if error.GetLine() else ""
        cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))[:200]
        raise OpweaveError(f"the TensorFlow {kind} is truncated or damaged{place}: {cause}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise OpweaveError(f"the TensorFlow {kind} is damaged: {str(error)[:200]}") from None
    return message


def _check_nesting(kind: str, data: bytes) -> None:
    depth = 0
    for match in _BRACKETS.finditer(data):
        depth += (match.lastindex == 1) - (match.lastindex == 2)
        if depth > MAX_NESTING:
            line = data.count(b"\n", 0, match.start()) + 1
            raise OpweaveError(f"the TensorFlow {kind} is nested more than {MAX_NESTING} deep at line {line}")


@cache
def _message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from tensorboard.compat.proto import config_pb2, event_pb2, graph_pb2, meta_graph_pb2, variable_pb2

    # tensorboard lacks SavedModel, which is only a version and a list of MetaGraphs.
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="opweave/saved_model.proto", package="opweave", dependency=[meta_graph_pb2.DESCRIPTOR.name]
    )
    fields = file.message_type.add(name="SavedModel").field
    fields.add(name="saved_model_schema_version", number=1, type=field.TYPE_INT64, label=field.LABEL_OPTIONAL)
    meta_graphs = fields.add(name="meta_graphs", number=2, type=field.TYPE_MESSAGE, label=field.LABEL_REPEATED)
    meta_graphs.type_name = "." + meta_graph_pb2.MetaGraphDef.DESCRIPTOR.full_name
    pool = descriptor_pool.Default()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        "GraphDef": graph_pb2.GraphDef,
        "MetaGraph": meta_graph_pb2.MetaGraphDef,
        "SavedModel": message_factory.GetMessageClass(pool.FindMessageTypeByName("opweave.SavedModel")),
        "RunMetadata": config_pb2.RunMetadata,
        "event": event_pb2.Event,
        "variable": variable_pb2.VariableDef,
    }

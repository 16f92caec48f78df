"""TensorFlow's timelines: the Chrome traces that `tensorflow.python.client.timeline` writes."""

import re
from typing import Any

import msgspec

from opweave.core.errors import OpweaveError
from opweave.formats.records import GraphFile
from opweave.formats.tensorflow.nodes import parse_output
from opweave.formats.tensorflow.runs import Execution, TfStep, name_in_graph, read_steps

_HEAD_BYTES = 2**16  # A timeline names its processes first.
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
_PROCESS = re.compile(rb'"name"\s*:\s*"(?:Allocators|\\?/[^"]{1,200} Compute)"')
_REQUESTED_BYTES = re.compile(r"requested_bytes: ([0-9]{1,18})")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    pid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: dict[str, Any] = {}


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


def is_tensorflow_timeline(data: bytes) -> bool:
    head = data[:_HEAD_BYTES]
    return bool(_JSON_START.match(head) and b'"ph"' in head and _PROCESS.search(head))


def read_tensorflow_timeline(data: bytes) -> GraphFile:
    events = _decode(data)
    processes = {event.pid: str(event.args.get("name")) for event in events if event.name == "process_name"}
    step = TfStep()
    for event in events:
        if event.ph == "X":
            track = processes.get(event.pid, str(event.pid)).removesuffix(" Compute")
            name = name_in_graph(str(event.args.get("name", event.name))).partition(":")[0]
            inputs = [name_in_graph(str(text)) for key, text in event.args.items() if key.startswith("input")]
            op = str(event.args.get("op", event.name))
            step.executions.append(Execution(track, name, op, event.ts, event.dur, inputs))
        elif event.ph == "O" and (size := _REQUESTED_BYTES.search(str(event.args.get("snapshot")))):
            step.output_bytes[parse_output(name_in_graph(event.name))] = int(size[1])
    return read_steps([step], "timeline")


def _decode(data: bytes) -> list[_Event]:
    try:
        trace: _Trace | list[_Event] = msgspec.json.decode(
            data.removeprefix(b"\xef\xbb\xbf"), type=_Trace | list[_Event]
        )
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OpweaveError(f"the TensorFlow timeline is truncated or damaged: {error}") from None
    except RecursionError:
        raise OpweaveError("the TensorFlow timeline is nested too deeply") from None
    return trace.events if isinstance(trace, _Trace) else trace

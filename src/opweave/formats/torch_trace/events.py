"""Decode a trace into the few kinds of event that matter. Times are whole nanoseconds from here on."""

import re
import sys
from collections import defaultdict
from typing import Any, Literal

import msgspec

from opweave.core.errors import OpweaveError
from opweave.formats.torch_trace.arguments import NO_ARGUMENTS, Arguments, integer, read_arguments
from opweave.formats.torch_trace.repair import repaired

Kind = Literal["operator", "annotation", "call", "kernel", "memcpy", "memset", "sync"]

MICROSECOND = 1000
_LATEST_NS = 10**22
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("cpu_op", "operator", ""), "operator"),
    **dict.fromkeys(("user_annotation", "python_function"), "annotation"),
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "hip_runtime", "xpu_runtime"), "call"),
    **dict.fromkeys(("memcpy", "gpu_memcpy"), "memcpy"),
    **dict.fromkeys(("memset", "gpu_memset"), "memset"),
    "kernel": "kernel",
    "cuda_sync": "sync",
}
_ABSENT = msgspec.Raw(b"null")


class Event(msgspec.Struct, gc=False, eq=False):
    kind: Kind
    name: str
    lane: str  # "thread 123" or "gpu 0 stream 7".
    start: int
    end: int
    arguments: Arguments = NO_ARGUMENTS


class Trace(msgspec.Struct):
    host: list[Event] = []  # Operators, annotations and runtime calls by start, the outer one first.
    device: list[Event] = []
    syncs: dict[int, Event] = {}  # What a synchronising call waited for, by the call's correlation.
    notes: list[str] = []


class _Record(msgspec.Struct, gc=False):
    ph: Any = ""
    cat: Any = ""
    name: Any = ""
    pid: Any = ""
    tid: Any = ""
    ts: msgspec.Raw = _ABSENT  # As a float, microseconds since 1970 would be rounded to a quarter.
    dur: msgspec.Raw = _ABSENT
    args: msgspec.Raw = _ABSENT


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[msgspec.Raw]
    distributed_info: Any = None


_decode_file = msgspec.json.Decoder(_File | list[msgspec.Raw]).decode
_decode_record = msgspec.json.Decoder(_Record).decode


def read_events(data: bytes) -> Trace:
    try:
        file = _read_file(data)
        trace = _collect(file.trace_events)
    except RecursionError:
        raise OpweaveError("the trace's JSON is nested too deeply to be a profiler trace.") from None
    if isinstance(file.distributed_info, dict):
        rank, ranks = (integer(file.distributed_info.get(key)) for key in ("rank", "world_size"))
        if rank is not None:
            trace.notes.append(f"This is rank {rank}{f' of {ranks}' if ranks else ''}.")
    return trace


def _read_file(data: bytes) -> _File:
    if re.match(rb"\s*\[", data) and not (data := data.rstrip()).endswith(b"]"):
        data = data.removesuffix(b",") + b"]"  # The format lets a bare array stay open.
    try:
        try:
            file = _decode_file(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            file = _decode_file(repaired(data))
    except msgspec.ValidationError as error:
        raise OpweaveError(f"not a Chrome trace: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "truncated" in str(error):
            raise OpweaveError(f"the trace is truncated: it ends mid-JSON after {len(data):,} bytes.") from None
        raise OpweaveError(f"the trace is damaged: {error}.") from None
    return file if isinstance(file, _File) else _File(file)


def _read_record(raw: msgspec.Raw, index: int) -> _Record:
    try:
        try:
            return _decode_record(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):  # Names taken from Python frames are sometimes not UTF-8.
            return _decode_record(bytes(raw).decode(errors="replace"))
    except msgspec.DecodeError as error:
        raise OpweaveError(f"event {index} of the trace is not a trace event: {error}.") from None


def _collect(records: list[msgspec.Raw]) -> Trace:
    trace = Trace()
    begun: defaultdict[str, list[tuple[_Record, int | None]]] = defaultdict(list)
    untimed: list[int] = []
    has_legacy_cuda = False
    for index, raw in enumerate(records):
        record = _read_record(raw, index)
        if record.ph == "X":
            start, length = _nanoseconds(record.ts), _nanoseconds(record.dur)
        elif record.ph == "B":
            begun[f"{record.pid} {record.tid}"].append((record, _nanoseconds(record.ts)))
            continue
        elif record.ph == "E" and (stack := begun[f"{record.pid} {record.tid}"]):
            end = _nanoseconds(record.ts)
            record, start = stack.pop()
            length = None if start is None or end is None else end - start
        else:
            continue
        if record.pid == "CUDA functions":
            has_legacy_cuda = True
        elif kind := _kind(record):
            if start is None or length is None or length < 0:
                untimed.append(index)
            else:
                _add(trace, record, kind, start, start + length)
    if untimed:
        problem = f"a missing, negative or non-numeric time (the first is event {untimed[0]})"
        if not trace.host and not trace.device:
            raise OpweaveError(f"every operator in the trace has {problem}.")
        trace.notes.append(f"Events left out because of {problem}: {len(untimed):,}.")
    if has_legacy_cuda:
        trace.notes.append("The legacy profiler's CUDA spans are not kernels and are left out: use torch.profiler.")
    trace.host.sort(key=lambda event: (event.start, -event.end))
    return trace


def _kind(record: _Record) -> Kind | None:
    category = str(record.cat or "").lower()
    if category == "python_function" and not str(record.name).startswith("nn.Module: "):
        return None
    return _KINDS.get(category)


def _add(trace: Trace, record: _Record, kind: Kind, start: int, end: int) -> None:
    name = sys.intern(str(record.name))
    arguments = read_arguments(record.args, name)
    if kind in ("operator", "annotation", "call"):
        trace.host.append(Event(kind, name, sys.intern(f"thread {record.tid}"), start, end, arguments))
        return
    device = record.pid if arguments.device is None else arguments.device
    stream = str(record.tid).removeprefix("stream ") if arguments.stream is None else arguments.stream
    event = Event(kind, name, sys.intern(f"gpu {device} stream {stream}"), start, end, arguments)
    if kind != "sync":
        trace.device.append(event)
    elif arguments.correlation is not None:
        trace.syncs[arguments.correlation] = event


def _nanoseconds(microseconds: msgspec.Raw) -> int | None:
    text = bytes(microseconds).strip(b'"')
    whole, _, fraction = text.partition(b".")
    try:
        if whole.isdigit() and (not fraction or fraction.isdigit()):
            value = int(whole + fraction[:3].ljust(3, b"0")) + (fraction[3:4] >= b"5")
        else:
            value = round(float(text) * MICROSECOND)
    except (ValueError, OverflowError):
        return None
    return value if abs(value) < _LATEST_NS else None

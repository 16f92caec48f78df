"""Looks in the cache before Dynamo traces a frame, and adds the frame to it afterwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._dynamo.convert_frame import ConvertFrameAssert

from opweave.capture.descriptions import UnstorableError
from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.dynamo.faithful.overriding import overriding
from opweave.capture.dynamo.stored.frames import load_frame, save_frame
from opweave.capture.dynamo.stored.keys import frame_key
from opweave.capture.dynamo.stored.notes import TraceNotes


def overrides(front_end: str, backend: Callable[..., Any]) -> tuple[Override, ...]:
    """`front_end` tells apart those that trace the same code differently."""
    return ((ConvertFrameAssert, "__call__", partial(_load_or_trace, front_end, backend)),)


def _load_or_trace(
    front_end: str, backend: Any, trace: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any
) -> Any:
    _, _, frame_state = args
    key = problem = ""
    try:
        key = frame_key(frame, front_end)
    except Exception as error:
        problem = _reason(error)
    if key and (loaded := load_frame(key, frame, frame_state, backend)):
        return loaded
    notes = TraceNotes()
    with overriding(notes.overrides()):
        converted = trace(converter, frame, *args, **kwargs)
    if not (converted.guarded_code and notes.analyses):
        return converted
    traced = notes.analyses[0].traced
    problem = problem or notes.analyses[0].why_not_storable or ("DDP has cut it up" if notes.analyses[1:] else "")
    if not problem:
        try:
            traced.stored_as = save_frame(key, frame, converted.guarded_code.code, notes)
        except Exception as error:
            problem = _reason(error)
    traced.why_not_stored = problem
    return converted


def _reason(error: Exception) -> str:
    """Storing only saves time, so no error in it may reach the job. The report gives it."""
    return str(error) if isinstance(error, UnstorableError) else f"storing failed with {error!r:.160}"

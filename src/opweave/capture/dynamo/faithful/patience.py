"""Under the backend, keeps Dynamo from tracing a large model before its sizes have been watched, or for a rare one."""

from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo import convert_frame

from opweave.capture.dynamo.detour import tally_of
from opweave.capture.dynamo.faithful import foresight
from opweave.capture.dynamo.faithful.conversion import model_in, untraced
from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.dynamo.faithful.overriding import overriding, replaced
from opweave.capture.size_watch import SizeWatch, is_slow_to_trace

_watches: WeakKeyDictionary[CodeType, SizeWatch] = WeakKeyDictionary()


def _convert(original: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
    model, config = model_in(frame), torch._dynamo.config
    is_told_about_sizes = not (config.assume_static_by_default and config.automatic_dynamic_shapes)
    follows_a_break = frame.f_code.co_name.startswith("torch_dynamo_resume_in")
    if model is None or is_told_about_sizes or follows_a_break or converter._one_graph or not is_slow_to_trace(model):
        return original(converter, frame, *args, **kwargs)
    watch = _watches.setdefault(frame.f_code, SizeWatch())
    is_first = not watch.earlier
    if watch.allows_trace(frame.f_locals, tally_of(frame.f_code).calls):
        with overriding(foresight.knowing(watch.earlier)):
            return original(converter, frame, *args, **kwargs)
    if not is_first:
        return untraced()
    with replaced(convert_frame, "_compile", lambda *_, **__: untraced()):  # The cache may have a graph.
        converted = original(converter, frame, *args, **kwargs)
    if converted.guarded_code:
        watch.note_graph()
    return converted


OVERRIDES: tuple[Override, ...] = ((convert_frame.ConvertFrameAssert, "__call__", _convert),)

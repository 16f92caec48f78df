"""Tells Dynamo what will change from call to call. It would first trace with the values fixed, and then again."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch._dynamo.pgo import FrameStateSizeEntry
from torch._dynamo.variables import builder

from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.size_watch import Outline


def knowing(earlier: Iterable[Outline]) -> tuple[Override, ...]:
    """`earlier` are of calls that Dynamo may not have seen, with its names for the arguments."""
    return ((builder, "process_automatic_dynamic", partial(_note_earlier_calls, earlier)),)


def _note_earlier_calls(
    earlier: Iterable[Outline], original: Any, tx: Any, name: str, entry: Any, **options: Any
) -> Any:
    for before in dict.fromkeys(outline[name] for outline in earlier if name in outline):
        if isinstance(before, tuple) and isinstance(entry.size, tuple) and len(before) == len(entry.size):
            original(tx, name, dataclasses.replace(entry, size=before), **options)
        elif type(before) is type(entry.scalar):
            original(tx, name, FrameStateSizeEntry.make_scalar(before), **options)
    return original(tx, name, entry, **options)


def _wrap_number(original: Any, wrapper: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """An attribute that the running code also assigns to is taken for a counter."""
    tx, source = wrapper.tx.output.current_tx, wrapper.source
    name = getattr(source, "member", None)
    if name and any(item.opname == "STORE_ATTR" and item.argval == name for item in tx.instructions):
        builder.process_automatic_dynamic(wrapper.tx, source.name, FrameStateSizeEntry.make_scalar(value + 1))
    return original(wrapper, value, *args, **kwargs)


OVERRIDES: tuple[Override, ...] = (
    (builder.VariableBuilder, "wrap_symint", _wrap_number),
    (builder.VariableBuilder, "wrap_symfloat", _wrap_number),
)

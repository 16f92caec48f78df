"""Keeps opweave's frames out of the tracebacks of a script that has not asked for it by name."""

import os
from types import TracebackType

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def drop_own_frames(error: BaseException) -> None:
    """A bare `raise` afterwards adds no entry for the frame that it is in."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    rebuilt = None
    for entry in reversed(kept):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, *_place_without_us(entry))
    error.__traceback__ = rebuilt


def _place_without_us(entry: TracebackType) -> tuple[int, int]:
    """torch calls us from one line of `Module.__call__`, and the module itself from the last."""
    code = entry.tb_frame.f_code
    if code.co_qualname != "Module._wrapped_call_impl" or vars(entry.tb_frame.f_locals["self"]).get(
        "_compiled_call_impl"
    ):
        return entry.tb_lasti, entry.tb_lineno
    import dis

    last_call = [item for item in dis.get_instructions(code) if item.opname == "CALL_FUNCTION_EX"][-1]
    return last_call.offset, last_call.positions.lineno  # type: ignore[union-attr, return-value]

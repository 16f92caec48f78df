"""Keeps the error of a signal's handler, such as a time-out, from being taken for a fault of opweave's."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum conversions.
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

from opweave.core.tracebacks import PACKAGE_FOLDER

_NUMBERS = [number for number in signal.valid_signals() if number != signal.SIGINT]  # Ctrl-C's is never caught.


@contextmanager
def handlers_errors_postponed(users_entry: CodeType | None = None) -> Iterator[None]:
    """Handlers run on time, but their errors are raised at the end. Not so below `users_entry`, which may hang."""
    errors: list[Exception] = []
    replaced: list[tuple[int, Any, Any]] = []

    def handle(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except Exception as error:
            if not replaced or _is_below(users_entry, frame):
                raise
            errors.append(error)

    try:
        if (
            any(map(callable, map(signal.getsignal, _NUMBERS)))
            and threading.current_thread() is threading.main_thread()
        ):
            for number in _NUMBERS:
                if callable(handler := signal.getsignal(number)):
                    replaced.append((number, handler, own := partial(handle, handler)))
                    signal.signal(number, own)
        yield
    finally:
        while replaced:
            number, handler, own = replaced.pop()
            if signal.getsignal(number) is own:
                signal.signal(number, handler)
        if errors:
            raise errors[0]


def _is_below(entry: CodeType | None, frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        if frame.f_code is entry:
            return True
        frame = frame.f_back
    return False

"""Holds Ctrl-C back while parameters are being updated."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum conversions.
import threading
from types import FrameType
from typing import Any


def ctrl_c_raises() -> bool:
    """A program that handles the signal itself expects the step to finish."""
    return threading.current_thread() is threading.main_thread() and (
        signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


class InterruptShield:
    """From `hold()` until the end of the `with` block, the signal is noted; then its handler runs."""

    def __init__(self) -> None:
        self.would_raise = False
        self._handler: Any = None
        self._held: list[FrameType | None] = []

    def __enter__(self) -> "InterruptShield":
        return self

    def hold(self) -> None:
        if self._handler is not None or threading.current_thread() is not threading.main_thread():
            return
        if callable(handler := signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, lambda _, frame: self._held.append(frame))
            self._handler, self.would_raise = handler, handler is signal.default_int_handler

    def release(self, deliver: bool = True) -> None:
        if (handler := self._handler) is None:
            return
        self._handler = None
        signal.signal(signal.SIGINT, handler)
        if self._held and deliver:
            handler(signal.SIGINT, self._held.pop())

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.release(deliver=error_type is not KeyboardInterrupt)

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
    """From `hold()` until the end of the outermost `with` block, the signal is noted; then its handler runs."""

    def __init__(self) -> None:
        self.would_raise = False
        self._handler: Any = None
        self._held: list[FrameType | None] = []
        self._depth = 0

    def __enter__(self) -> "InterruptShield":
        self._depth += 1
        return self

    def hold(self) -> None:
        if self._handler is not None:
            return
        self.would_raise = False
        if (handler := signal.getsignal(signal.SIGINT)) is signal.default_int_handler or callable(handler):
            try:
                signal.signal(signal.SIGINT, self._note)
            except ValueError:  # Only the main thread gets signals.
                return
            self._handler, self.would_raise = handler, handler is signal.default_int_handler

    def _note(self, _: int, frame: FrameType | None) -> None:
        self._held.append(frame)

    def release(self, deliver: bool = True) -> None:
        if (handler := self._handler) is None:
            return
        self._handler = None
        signal.signal(signal.SIGINT, handler)
        if held := self._held:
            self._held = []
            if deliver:
                handler(signal.SIGINT, held[-1])

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.release(deliver=error_type is not KeyboardInterrupt)

"""Runs the user's function itself, and times nothing but that."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opweave.runtime.context import StepContext


class PlainCalls:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self.latest_s: float | None = None  # Whoever wants to know whether a call has run plainly clears it first.
        self.scope: Callable[[], AbstractContextManager[Any]] = nullcontext

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._context.shield.release()
        self._context.catch_up()
        with self.scope():
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self.latest_s = time.perf_counter() - began
        return result

"""What `enable()` changes in torch, and when those changes must stand aside."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from opweave.core.tracebacks import PACKAGE_FOLDER, drop_own_frames

_FOLDER = os.path.dirname(__file__) + os.sep
_is_compiling = torch.compiler.is_dynamo_compiling
_NOT_THE_WORK = (_FOLDER, f"{PACKAGE_FOLDER}cli{os.sep}", f"{PACKAGE_FOLDER}__main__")


class Patches:
    def __init__(self, before_call: Callable[[], None]) -> None:
        self.before_call = before_call  # For those that are taken.
        self.thread = 0  # Only its calls are taken: the executor needs all cores, so other threads would have to wait.
        # After an update inside autocast, eager goes on with its casts of the old weights. A program would not.
        self.has_stale_casts = False
        self._made: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._made.append((owner, name, vars(owner)[name], replacement))
        setattr(owner, name, replacement)

    def stand_in(self, owner: Any, name: str, take: Callable[..., Any]) -> None:
        """`take` gets the original function, its caller's frame, and the arguments as a tuple and a dictionary."""
        original = vars(owner)[name]

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(*args, **kwargs)
            try:
                if threading.get_ident() != self.thread or must_stand_aside():
                    return original(*args, **kwargs)
                self.before_call()
                return take(original, sys._getframe(1), args, kwargs)
            except BaseException as error:
                drop_own_frames(error)
                raise

        self.replace(owner, name, stand_in)

    def remove_all(self) -> None:
        """A stand-in that someone else has wrapped since stays in their wrapper, and only passes calls on."""
        self.thread = 0
        while self._made:
            owner, name, original, replacement = self._made.pop()
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)


def must_stand_aside() -> bool:
    """Whether the call belongs to another of our front ends or to a compiler, or someone is looking at it."""
    is_looked_at = sys.gettrace() is not None or torch.autograd._profiler_enabled() or _has_debugger()
    is_transformed = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    has_modes = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
    is_compiled = torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    return bool(is_looked_at or is_transformed or has_modes or is_compiled) or _is_in_a_front_end(sys._getframe(1))


def _has_debugger() -> bool:
    monitoring = getattr(sys, "monitoring", None)
    return monitoring is not None and monitoring.get_tool(monitoring.DEBUGGER_ID) is not None


def _is_in_a_front_end(frame: FrameType | None) -> bool:
    while frame is not None:
        file = frame.f_code.co_filename
        if file.startswith(PACKAGE_FOLDER) and not file.startswith(_NOT_THE_WORK):
            return True
        frame = frame.f_back
    return False

"""Dynamo restores torch's and Python's generators after each frame, so other threads would draw the same again."""

import random
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.variables import user_defined

from opweave.capture.draws import standing_in_for_the_generator
from opweave.capture.dynamo.faithful.overriding import replaced
from opweave.capture.private_api import unseen_by_modes
from opweave.machine.forks import forks_wait

_set_pythons_state = random.setstate
_restores_to_skip: dict[int, tuple[int, int]] = {}  # By thread: the place that Dynamo's callback was called from.


def leaving_generators_alone(callback: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that Dynamo's interpreter hook calls with each new frame. A fork waits for it to end."""

    @wraps(callback)
    def call(*args: Any, **kwargs: Any) -> Any:
        with unseen_by_modes(), torch._C.DisableTorchFunction():
            copy = torch.default_generator.clone_state()
        with forks_wait, standing_in_for_the_generator(copy):
            if threading.active_count() == 1:  # Nobody else can have drawn from Python's.
                return callback(*args, **kwargs)
            try:
                return _without_pythons_generator(callback, *args, **kwargs)
            finally:
                _skip_next_restore(sys._getframe(1))

    return call


def _without_pythons_generator(callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Older releases restore it in `convert_frame`. To learn a draw's type, Dynamo makes one."""
    unrestored = SimpleNamespace(**vars(random) | {"setstate": lambda _: None})
    with convert_frame.compile_lock, replaced(convert_frame, "random", unrestored):
        call_random_fn = user_defined.call_random_fn

        def with_private_example(tx: Any, function: Any, *rest: Any) -> Any:
            example = call_random_fn(tx, getattr(random.Random(0), function.__name__), *rest)
            tx.output.random_calls[-1] = (function, *tx.output.random_calls[-1][1:])
            return example

        with replaced(user_defined, "call_random_fn", with_private_example):
            return callback(*args, **kwargs)


def _skip_next_restore(caller: FrameType) -> None:
    """Newer releases call `random.setstate` from C++, as soon as the callback has returned."""
    if torch.__version__ >= "2.13":
        _restores_to_skip[threading.get_ident()] = _place_of(caller)
        random.setstate = _set_state_unless_restoring


def _set_state_unless_restoring(state: Any) -> None:
    place = _restores_to_skip.pop(threading.get_ident(), None)
    random.setstate = _set_state_unless_restoring if _restores_to_skip else _set_pythons_state
    if place != _place_of(sys._getframe(1)):
        _set_pythons_state(state)


def _place_of(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti

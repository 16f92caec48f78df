"""Finds the moments in which Dynamo works for opweave, through `TrainStep` or the user's own `torch.compile`.

One hook stays in Dynamo, and it passes over other backends. All else is changed only while a frame is being traced,
under Dynamo's own lock.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.guards import GuardManager
from torch._dynamo.convert_frame import CatchErrorsWrapper, ConvertFrameAssert, compile_lock
from torch._dynamo.eval_frame import OptimizeContext, TorchPatcher
from torch.distributions import Distribution

from opweave.capture.faithful.calls import call_overrides

MOST_GRAPHS = 24  # Per function: training and evaluation, frozen layers, shapes, and so on.
# It notices a late `mark_dynamic`, which changes no result, at the cost of five failing look-ups for each tensor.
_MARKING_GUARD = "add_dimension_marking_guard"
_SETTINGS: dict[str, Any] = {
    "enable_dynamo_decompositions": False,  # They round otherwise, through operators that only Inductor has.
    "use_recursive_dict_tags_for_guards": False,
}
if torch.__version__ < "2.13":  # There this shortcut hides a change of `requires_grad`.
    _SETTINGS["skip_tensor_guards_with_matching_dict_tags"] = False


@cache
def install() -> None:
    initialise = OptimizeContext.__init__

    @wraps(initialise)
    def initialise_faithfully(self: OptimizeContext, callback: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(callback, CatchErrorsWrapper) or not _backend_of(callback).startswith("opweave."):
            return initialise(self, callback, *args, **kwargs)
        callback.__class__ = _FaithfulCallback
        with _keeping_validation():
            initialise(self, callback, *args, **kwargs)

    OptimizeContext.__init__ = initialise_faithfully  # type: ignore[method-assign]


def _backend_of(callback: Any) -> str:
    """The module in which it is defined."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return str(getattr(getattr(callback, "compiler_fn", callback), "__module__", ""))


@contextlib.contextmanager
def _keeping_validation() -> Iterator[None]:
    """Dynamo's first use turns off the checks of torch.distributions, for good. Its other patches only stop tracing."""
    validates, was_patched = Distribution._validate_args, TorchPatcher.patch.cache_info().currsize
    try:
        yield
    finally:
        Distribution._validate_args = validates
        if not was_patched:
            TorchPatcher.patch.cache_clear()  # Another backend's first use must find it as it would have.


class _FaithfulCallback(CatchErrorsWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The user's `fullgraph=True` turns a graph break into an error, so there we can only warn.
        is_users = _backend_of(self) == "opweave.step.backend"
        is_whole = isinstance(self._torchdynamo_orig_backend, ConvertFrameAssert)
        may_break = not (is_users and is_whole)
        config = torch._dynamo.config
        settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        if not is_users:
            settings |= _settings_for_a_step(is_whole)
        if may_break:
            settings["trace_numpy"] = False  # Dynamo would put torch in the place of NumPy, random stream included.
        with compile_lock, config.patch(settings), _quietly(), contextlib.ExitStack() as stack:
            for owner, name, override in call_overrides(may_break):
                stack.enter_context(_replaced(owner, name, override))
            if not is_users and hasattr(GuardManager, _MARKING_GUARD):
                stack.enter_context(_replaced(GuardManager, _MARKING_GUARD, lambda *_: None))
            return super().__call__(*args, **kwargs)


def _settings_for_a_step(is_whole: bool) -> dict[str, Any]:
    # transformers warns once from inside its forward passes, which would otherwise break the graph.
    library = sys.modules.get("transformers.utils.logging")
    loggers = [getattr(library, name) for name in ("warning_once", "info_once") if hasattr(library, name)]
    return {
        "allow_rnn": True,
        "suppress_errors": not is_whole,  # Earlier pieces have run by then, so the step cannot start again.
        "record_runtime_overhead": False,  # Marks for the profiler, which every call pays for.
        "recompile_limit": MOST_GRAPHS,
        "ignore_logging_functions": {*torch._dynamo.config.ignore_logging_functions, *loggers},
    }


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo's own account of a graph break is left out, unless the user has asked torch for logs."""
    if os.environ.get("TORCH_LOGS") or logging.getLogger("torch._dynamo").isEnabledFor(logging.INFO):
        yield
        return
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    known = list(logging.root.manager.loggerDict.items())
    loggers = [logger for name, logger in known if name.startswith("torch") and isinstance(logger, logging.Logger)]
    handlers = {handler for logger in loggers for handler in logger.handlers}
    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        with _replaced(torch._dynamo.utils, "warn_once", lambda *_, **__: None):
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)

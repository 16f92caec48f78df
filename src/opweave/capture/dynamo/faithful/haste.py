"""Spares a trace the work that changes nothing in its graph or its guards."""

from typing import Any

from torch._dynamo import convert_frame, guards, symbolic_convert
from torch._subclasses.fake_tensor import FakeTensorMode

from opweave.capture import fake_results
from opweave.capture.dynamo.faithful.departure import Override
from opweave.machine.collector import collector_paused


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    with collector_paused():
        return original(*args, **kwargs)


def _describe_guard(original: Any, code: str, guard: Any) -> Any:
    """Without a line of the user's, Dynamo would format its own stack for each guard."""
    return original(code, guard if guard is not None and guard.user_stack else None)


def _time_guards(*_: Any) -> float:
    """Dynamo would flush the processor's caches to time each graph's guards, only for its log."""
    return 0.0


def _name_function(*_: Any) -> None:
    """Dynamo would tokenize each source file that it enters, only for its log."""


OVERRIDES: tuple[Override, ...] = (
    (FakeTensorMode, "dispatch", fake_results.dispatch),
    (convert_frame, "_compile", _compile),
    (guards, "get_verbose_code_part", _describe_guard),
    (guards, "profile_guard_manager", _time_guards),
    (symbolic_convert, "get_funcname", _name_function),
)

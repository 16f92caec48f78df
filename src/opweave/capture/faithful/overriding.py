"""Puts overrides into Dynamo while it traces one frame."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._guards import TracingContext

from opweave.capture.faithful.departure import DepartureError, Override
from opweave.capture.places import users_line
from opweave.core.errors import OpweaveWarning


@contextlib.contextmanager
def overriding(overrides: Iterable[Override], may_break: bool) -> Iterator[None]:
    """Where two replace one function, the later one is asked first."""
    with contextlib.ExitStack() as stack:
        for owner, name, override in overrides:
            stack.enter_context(replaced(owner, name, _around(getattr(owner, name), override, may_break)))
        yield


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _around(original: Any, override: Callable[..., Any], may_break: bool) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            return override(original, *args, **kwargs)
        except DepartureError as error:
            departure = error
        if may_break:
            departure.break_graph()
        line = users_line((frame.filename, frame.lineno) for frame in TracingContext.extract_stack())
        message = f"With fullgraph=True, results may differ from eager's: {departure}, at {line}."
        warnings.warn(message, OpweaveWarning, stacklevel=1)
        return original(*args, **kwargs) if departure.traced is None else departure.traced

    return replacement

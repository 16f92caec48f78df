"""Puts overrides into Dynamo while it traces one frame."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opweave.capture.dynamo.faithful.departure import DepartureError, Override


@contextlib.contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Where two replace one function, the later one is asked first."""
    with contextlib.ExitStack() as stack:
        for owner, name, override in overrides:
            stack.enter_context(replaced(owner, name, _around(getattr(owner, name), override)))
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


def _around(original: Any, override: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            return override(original, *args, **kwargs)
        except DepartureError as error:
            departure = error
        departure.break_graph()

    return replacement

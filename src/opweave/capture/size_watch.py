"""Decides when a call with new shapes is worth a trace. The calls that run eagerly until then show which sizes change.

Dynamo would trace the first shapes as constants, and then again for each size that it sees change. A shape that comes
now and then, such as an epoch's last batch, gains too little to pay for a trace. Only counts decide, so runs repeat.
"""

from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch

Outline = dict[str, Any]  # Each tensor's shape and each number, by its path in Python's notation.
WATCHED_CALLS = 2
_MOST_CALLS_BETWEEN = 8  # On average. Misses that lie further apart are rare.
_MOST_RARE_CALLS, _MOST_OUTLINES = 200, 8
_FEWEST_WEIGHTS = 16


def outline_of(value: Any, path: str = "") -> Outline:
    if isinstance(value, torch.Tensor):
        return {} if value.is_nested else {path: tuple(value.shape)}
    if type(value) in (int, float):
        return {path: value}
    steps: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        steps = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        steps = [(f"[{number}]", item) for number, item in enumerate(value)]
        steps += [(f".{name}", item) for name, item in zip(getattr(value, "_fields", ()), value, strict=False)]
    return {name: found for step, item in steps for name, found in outline_of(item, path + step).items()}


def is_slow_to_trace(model: torch.nn.Module) -> bool:
    """A small model is traced again in less time than watching it would lose."""
    return next(islice(torch.nn.Module.parameters(model), _FEWEST_WEIGHTS - 1, None), None) is not None


class SizeWatch:
    def __init__(self) -> None:
        self.earlier: deque[Outline] = deque(maxlen=_MOST_OUTLINES)  # Of the calls that it was asked about.
        self._traced: set[tuple[Any, ...]] = set()
        self._misses: deque[int] = deque(maxlen=WATCHED_CALLS + 1)  # How many calls the graphs had served by each.
        self._rare_calls = 0

    def note(self, arguments: Mapping[str, Any]) -> None:
        self.earlier.append(outline_of(dict(arguments), "L"))

    def allows_trace(self, arguments: Mapping[str, Any], served_calls: int) -> bool:
        """Ask once for each call that no graph fits. `served_calls` is how many the graphs have run so far."""
        self.note(arguments)
        if _shapes_in(self.earlier[-1]) in self._traced:  # Something else has changed, as after eval().
            return True
        misses = self._misses
        misses.append(served_calls)
        self._rare_calls += 1
        is_regular = len(misses) > WATCHED_CALLS and misses[-1] - misses[0] <= _MOST_CALLS_BETWEEN * WATCHED_CALLS
        if not (is_regular or self._rare_calls > _MOST_RARE_CALLS):
            return False
        self.note_graph()
        return True

    def hurry(self, calls_left: int) -> None:
        """Only so many calls are watched before the first trace."""
        self._misses.extend([0] * (WATCHED_CALLS - calls_left))

    def note_graph(self) -> None:
        """The latest call gets one."""
        self._traced.add(_shapes_in(self.earlier[-1]))
        self._misses.clear()
        self._rare_calls = 0


def _shapes_in(outline: Outline) -> tuple[Any, ...]:
    return tuple(shape for shape in outline.values() if type(shape) is tuple)

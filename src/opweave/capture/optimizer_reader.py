"""Keeps one view of the optimizers for as long as it holds, since making one costs as much as a small step.

Most of what it depends on is in dictionaries, whose versions change whenever they do. Only when one has changed are
the settings read again, and only when more than those has changed is a new view made.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.hooks import wrapped_functions
from opweave.capture.optimizers import (
    OptimizerView,
    arrangement_of,
    dictionaries_behind,
    functions_behind_step,
    settings_rows,
)
from opweave.capture.private_api import dict_versions

_is_deterministic = torch._C._get_deterministic_algorithms
_code_of = attrgetter("__code__")
_IMMUTABLE = (float, int, bool, str, type(None))


class OptimizerReader:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._view: OptimizerView | None = None
        self._arrangements: list[Any] = []
        self._rows: list[Any] = []
        self._functions: list[Any] = []  # A function's code can be replaced in place.
        self._codes: list[Any] = []
        self._dictionaries: list[dict[Any, Any]] = []
        self._stamp: list[Any] | None = None  # None if a setting can change in place, as a tensor does.

    def view(self) -> OptimizerView:
        """The same object as last time, with today's settings, unless something else has changed."""
        view, stamp = self._view, self._current_stamp()
        if view is not None and stamp == self._stamp:
            return view
        arrangements = list(map(arrangement_of, self._optimizers))
        rows = list(map(settings_rows, self._optimizers))
        if view is None or self._is_outdated(arrangements, rows):
            view = self._new_view(arrangements)
        elif rows != self._rows:
            view.use_settings(rows)
        has_same_settings, self._rows, self._stamp = rows == self._rows, rows, None
        if has_same_settings and all(map(_has_immutable_settings, self._optimizers)):  # No scheduler is at work.
            self._dictionaries = [item for optimizer in self._optimizers for item in dictionaries_behind(optimizer)]
            self._stamp = self._current_stamp()
        return view

    def _current_stamp(self) -> list[Any]:
        stamp = [*dict_versions(self._dictionaries), *map(_code_of, self._functions), _is_deterministic()]
        for optimizer in self._optimizers:
            kind = type(optimizer)
            stamp += (kind, kind.step, getattr(kind, "_init_group", None))
            for group in optimizer.param_groups:
                stamp += (id(group), *map(id, group["params"]))
        return stamp

    def _is_outdated(self, arrangements: list[Any], rows: list[Any]) -> bool:
        if arrangements != self._arrangements or list(map(_code_of, self._functions)) != self._codes:
            return True
        return rows != self._rows and (None in rows or None in self._rows)

    def _new_view(self, arrangements: list[Any]) -> OptimizerView:
        outermost = [function for optimizer in self._optimizers for function in functions_behind_step(optimizer)]
        self._functions = [function for outer in outermost for function in wrapped_functions(outer)]
        self._codes = list(map(_code_of, self._functions))
        self._view, self._arrangements = OptimizerView(self._optimizers), arrangements
        return self._view


def _has_immutable_settings(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    return all(
        type(group) is dict and _is_immutable(value)
        for group in groups
        for name, value in group.items()
        if name not in ("params", "param_names")
    )


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in _IMMUTABLE

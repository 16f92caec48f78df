"""Keeps one view of the optimizers for as long as it holds, since making one costs as much as a small step."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch.optim import Optimizer

from opweave.capture.hooks import wrapped_functions
from opweave.capture.optimizers import OptimizerView, arrangement_of, functions_behind_step, settings_rows

_code_of = attrgetter("__code__")


class OptimizerReader:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._view: OptimizerView | None = None
        self._arrangements: list[Any] = []
        self._rows: list[Any] = []
        self._functions: list[Any] = []  # A function's code can be replaced in place.
        self._codes: list[Any] = []

    def view(self) -> OptimizerView:
        """The same object as last time, with today's settings, unless something else has changed."""
        arrangements = list(map(arrangement_of, self._optimizers))
        rows = list(map(settings_rows, self._optimizers))
        view = self._view
        if view is None or self._is_outdated(arrangements, rows):
            view = self._new_view(arrangements)
        elif rows != self._rows:
            view.use_settings(rows)
        self._rows = rows
        return view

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

"""Refuses a backward pass whose checkpoints would, in eager, be computed again with other values than were traced.

These are the values that hardly ever change between the passes: layers, their tensors, a library's settings.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from opweave.core.errors import OpweaveError

Run = Callable[..., Sequence[Any]]
Entry = tuple[dict[str, Any], str, Any]  # A table, a name in it, and its value in the forward pass.
_TABLES = ("_parameters", "_buffers", "_modules")


class WatchedValues:
    def __init__(self) -> None:
        self._tables: list[tuple[Callable[[], dict[str, Any]], Collection[str]]] = []

    def add_module(self, module: torch.nn.Module, names: set[str]) -> None:
        """A guard must keep the graph to this very module. Also watches objects that it holds, such as a config."""
        reference, own = weakref.ref(module), names & vars(module).keys()
        self._add(lambda: vars(reference()), own)
        for table in _TABLES:
            self._add(lambda table=table: vars(reference())[table], names & vars(module)[table].keys())  # type: ignore[misc]
        for name in own:
            held = getattr(vars(module)[name], "__dict__", {})
            self._add(lambda name=name: getattr(vars(reference()).get(name), "__dict__", {}), names & held.keys())  # type: ignore[misc]

    def add_globals(self, scope: dict[str, Any], names: set[str]) -> None:
        self._add(lambda: scope, {name for name in names if callable(scope.get(name))})

    def _add(self, table_of: Callable[[], dict[str, Any]], names: Collection[str]) -> None:
        if names:
            self._tables.append((table_of, names))

    def around(self, run: Run) -> Run:
        def run_watched(*inputs: Any) -> Sequence[Any]:
            outputs = run(*inputs)
            tables = [(table_of(), names) for table_of, names in self._tables]
            check = partial(_check, [(table, name, table.get(name)) for table, names in tables for name in names])
            given = set(map(id, inputs))
            for node in {getattr(output, "grad_fn", None) for output in outputs if id(output) not in given} - {None}:
                node.register_hook(check)  # type: ignore[union-attr]
            return outputs

        return run_watched if self._tables else run


def _check(entries: list[Entry], *_: Any) -> None:
    for table, name, before in entries:
        now = table.get(name)
        if now is not before and not (type(now) is type(before) in (int, float, str, tuple) and now == before):
            raise OpweaveError(
                f"`{name}` has changed since the forward pass, and a checkpoint or a backward function reads it. "
                "A compiled model would use the old value. Change it after backward(), or do not compile that part."
            )

"""Calls a function when a module has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    def __init__(self, name: str, on_import: Callable[[], None]) -> None:
        self._name, self._on_import = name, on_import
        self._is_waiting = name not in sys.modules
        if self._is_waiting:
            sys.meta_path.insert(0, self)
        else:
            on_import()

    def cancel(self) -> None:
        self._is_waiting = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        """Libraries ask for a spec only to see whether it is installed, so the watch lasts until one is run."""
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        loader: Any = spec and spec.loader

        def run_and_tell(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self._is_waiting:
                self.cancel()
                self._on_import()

        if loader is not None:
            loader.exec_module = run_and_tell
        return spec

"""Calls a function that Dynamo has captured whole, without Dynamo's wrappers, which cost more than its guards.

Dynamo's cache holds, for each graph, its guards and the bytecode that gathers its inputs and builds the result. This
checks the same guards and runs the same bytecode. Dynamo empties an entry when an object whose identity it guards has
died, and then unlinks the guards from it.
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, get_eval_frame_callback
from torch._dynamo import eval_frame


class Shortcut:
    def __init__(self, function: FunctionType) -> None:
        self._code, self._globals = function.__code__, function.__globals__
        self._functions: dict[int, FunctionType] = {}  # By the id of their code, which they keep alive.
        self._latest_guards: Any = None  # They are tried first.
        self._latest_function: FunctionType | None = None

    def find(self, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        """What to call with these arguments, or None if Dynamo has to see them."""
        stance = eval_frame._stance
        if stance.stance != "default" or stance.backend is not None or get_eval_frame_callback() is not None:
            return None
        latest = self._latest_guards
        if latest is not None and latest.cache_entry is not None and latest.root.check(arguments):
            return self._latest_function
        for entry in _debug_get_cache_entry_list(self._code):
            code, guards = entry.code, entry.guard_manager
            if code is not None and guards is not latest and guards.root.check(arguments):
                self._latest_guards = guards
                self._latest_function = self._functions.get(id(code)) or self._function_of(code)
                return self._latest_function
        self._functions.clear()  # Some may have left the cache.
        self._latest_guards = self._latest_function = None
        return None

    def failing_guard(self, arguments: dict[str, Any]) -> str:
        """Of the latest graph, in Dynamo's words."""
        entries = [entry for entry in _debug_get_cache_entry_list(self._code) if entry.code is not None]
        parts = entries[0].guard_manager.root.check_verbose(arguments).verbose_code_parts if entries else []
        return str(parts[0]).partition("  #")[0].strip()[:120] if parts else ""

    def _function_of(self, code: CodeType) -> FunctionType:
        """Dynamo wraps the backend's function so as not to trace it. Here nothing traces."""
        names = dict(self._globals)
        for name in code.co_names:
            while name.startswith("__compiled_fn") and getattr(names[name], "_torchdynamo_disable", False):
                names[name] = names[name]._torchdynamo_orig_callable
        function = self._functions[id(code)] = FunctionType(code, names)
        return function

"""Calls a function that Dynamo has captured whole, without Dynamo's wrappers, which cost more than its guards.

Dynamo's cache holds, for each graph, its guards and the bytecode that gathers its inputs and builds the result. This
checks the same guards and runs the same bytecode. The cache is read on every call: Dynamo empties an entry when an
object whose identity it guards has died.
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
        self._latest: CodeType | None = None  # Its guards are tried first.

    def find(self, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        """What to call with these arguments, or None if Dynamo has to see them."""
        stance = eval_frame._stance
        if stance.stance != "default" or stance.backend is not None or get_eval_frame_callback() is not None:
            return None
        entries = _debug_get_cache_entry_list(self._code)
        if entries[1:]:
            entries.sort(key=lambda entry: entry.code is not self._latest)
        for entry in entries:
            if (code := entry.code) is not None and entry.guard_manager.root.check(arguments):
                self._latest = code
                return self._functions.get(id(code)) or self._function_of(code)
        self._functions.clear()  # Some may have left the cache.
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

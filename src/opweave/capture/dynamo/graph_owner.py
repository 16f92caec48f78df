"""Dynamo keeps a backend, and the graphs that it returned, in globals. So it gets only weak references to ours."""

import weakref
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class GraphOwner:
    """While it lives, so do the backend's graphs and all that they refer to, such as the model."""

    def __init__(self, backend: Function) -> None:
        self._backend = backend
        self._graphs: list[Function] = []

    def weak_backend(self) -> Function:
        """Dynamo calls it and its graphs only on behalf of whoever holds this owner."""
        owner = weakref.proxy(self)

        def compile_graph(*arguments: Any) -> Function:
            owner._graphs.append(owner._backend(*arguments))
            number = len(owner._graphs) - 1
            return lambda *inputs: owner._graphs[number](*inputs)

        return compile_graph

"""Hot loops that run as plain Python on small inputs, and through Numba on large ones.

Loading Numba takes half a second and the first compilation some seconds, which a small job should not pay.
A loop, and the helpers it names, keep to the Python that Numba accepts, and index tables as `table[row][column]`.
In a function that has a comprehension, Numba silently drops writes such as `record.field[index] = value`. So those go
in helpers, and a test compares the two forms.
"""

import hashlib
import types
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_STEPS_WORTH_COMPILING = 400_000  # About a second of Python.
_registered: set[Callable[..., Any]] = set()


class HotLoop(Generic[Arguments, Result]):
    def __init__(self, loop: Callable[Arguments, Result], *helpers: Callable[..., Any], allocates: bool = True) -> None:
        """A loop that allocates nothing is spared the counting of references, which can cost more than its work."""
        self._options: dict[str, Any] = {} if allocates else {"_nrt": False, "forceinline": True}
        self._loop, self._helpers, self._steps = loop, helpers, 0.0

    def for_size(self, steps: float) -> Callable[Arguments, Result]:
        """The faster form for a job of about this many inner steps, counting earlier jobs. Both give one result."""
        self._steps += steps
        return self.compiled if self._steps > _STEPS_WORTH_COMPILING else self.interpreted

    def interpreted(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Arrays become lists, which Python indexes faster. So a loop returns results and writes to no argument."""
        loop: Callable[..., Result] = self._loop
        return loop(*map(_as_lists, args), **kwargs)

    @cached_property
    def compiled(self) -> Callable[Arguments, Result]:
        import numba
        from numba.extending import register_jitable

        for helper in set(self._helpers) - _registered:
            register_jitable(nopython=True, **self._options)(helper)
            _registered.add(helper)
        # Numba's cache watches only the loop's own file, so the helpers' files go into its name.
        files = sorted({Path(function.__code__.co_filename) for function in self._helpers})
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
        loop = types.FunctionType(self._loop.__code__, self._loop.__globals__)
        loop.__qualname__ += f"_{digest}"
        try:
            compiled: Any = numba.njit(cache=True, **self._options)(loop)
        except RuntimeError:  # There is no writable folder for the cache.
            compiled = numba.njit(**self._options)(loop)
        return compiled  # type: ignore[no-any-return]


def _as_lists(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    return type(value)(*map(_as_lists, value)) if isinstance(value, tuple) else value

"""Hot loops that run as plain Python on small inputs, and through Numba on large ones.

Loading Numba takes half a second and the first compilation some seconds, which a small job should not pay.
A loop, and the helpers it names, keep to the Python that Numba accepts, and index tables as `table[row][column]`.
In a function that has a comprehension, Numba silently drops writes such as `record.field[index] = value`. So those go
in helpers, and a test compares the two forms.
"""

import hashlib
import pickle
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_STEPS_WORTH_COMPILING = 400_000  # About a second of Python.
_STEPS_WORTH_WAITING = 10 * _STEPS_WORTH_COMPILING
_COMPILE = "import pickle, sys; loop, types = pickle.load(sys.stdin.buffer); loop.compiled.compile(types)"
_registered: set[Callable[..., Any]] = set()
_late: ContextVar[set[object] | None] = ContextVar("late", default=None)


@contextmanager
def compiling_aside(has_deadline: bool) -> Iterator[set[object]]:
    """A loop that was never compiled runs as Python, while another process compiles it. Yields the set of those.

    That process is left to finish, so that even short runs end up with a full cache.
    """
    late: set[object] = set()
    token = _late.set(late if has_deadline else None)
    try:
        yield late
    finally:
        _late.reset(token)


class HotLoop(Generic[Arguments, Result]):
    def __init__(self, loop: Callable[Arguments, Result], *helpers: Callable[..., Any], allocates: bool = True) -> None:
        """A loop that allocates nothing is spared the counting of references, which can cost more than its work."""
        self._options: dict[str, Any] = {} if allocates else {"_nrt": False, "forceinline": True}
        self._loop, self._helpers, self._steps = loop, helpers, 0.0
        self._is_cached = False

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(HotLoop, allocates=not self._options), (self._loop, *self._helpers)

    def for_size(self, steps: float) -> Callable[Arguments, Result]:
        """The faster form for a job of about this many inner steps, counting earlier jobs. Both give one result."""
        self._steps += steps
        if self._steps <= _STEPS_WORTH_COMPILING:
            return self.interpreted
        return self.compiled if steps > _STEPS_WORTH_WAITING else self._compiled_if_ready

    def interpreted(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        """Arrays become lists, which Python indexes faster. So a loop returns results and writes to no argument."""
        loop: Callable[..., Result] = self._loop
        return loop(*map(_as_lists, args), **kwargs)

    def is_ready(self, *args: Any) -> bool:
        """Whether to call `compiled` with such arguments. False only inside `compiling_aside`."""
        if (late := _late.get()) is None or self._is_cached:
            return True
        dispatcher: Any = self.compiled
        folder = dispatcher.stats.cache_path
        self._is_cached = not folder or any(Path(folder).glob(f"*.{dispatcher.py_func.__qualname__}-*.nbc"))
        if not self._is_cached and self not in late:
            late.add(self)
            job = pickle.dumps((self, tuple(map(dispatcher.typeof_pyval, args))))
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            run = partial(subprocess.run, [sys.executable, "-P", "-c", _COMPILE], input=job, **quiet)
            threading.Thread(target=run, daemon=True).start()
        return self._is_cached

    def _compiled_if_ready(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (self.compiled if self.is_ready(*args) else self.interpreted)(*args, **kwargs)

    @cached_property
    def compiled(self) -> Callable[Arguments, Result]:
        import numba
        from numba.extending import register_jitable

        for helper in set(self._helpers) - _registered:
            register_jitable(nopython=True, **self._options)(helper)
            _registered.add(helper)
        # Numba's cache watches only the loop's own file, so all that the code depends on goes into its name.
        files = sorted({Path(function.__code__.co_filename) for function in (self._loop, *self._helpers)})
        versions = f"{sys.version} {numba.__version__} {Path(self._loop.__code__.co_filename).stat().st_mtime}"
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files) + versions.encode()).hexdigest()[:12]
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

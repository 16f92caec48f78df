"""Runs inside the user's script. It tells the tuner of each step, and holds the script at one when told to."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

FOLDER = os.environ.get("OPWEAVE_TUNE_TRIAL", "")
TASK = os.environ.get("OPWEAVE_TUNE_TASK", "")  # "inspect" also records the graph; "backend" compiles the model.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_GIVEN = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
_STOP = os.path.join(FOLDER, "stop")
_logs: dict[int, int] = {}  # By process, since a fork inherits them.


def say(**event: Any) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() not in _logs:
            path = os.path.join(FOLDER, f"{os.getpid()}.events")
            _logs[os.getpid()] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(_logs[os.getpid()], json.dumps(event).encode() + b"\n")


def step(stream: str, certain: bool, timed: bool = True) -> None:
    """A step has ended. It is `certain` if it is a training step, and not merely something that repeats."""
    if timed:
        say(step=stream, at=time.monotonic(), certain=certain)
    if os.path.exists(_STOP):
        with contextlib.suppress(OSError), open(_STOP, encoding="utf-8") as stop:
            if stop.read() not in ("", stream):
                return
        say(parked=True)
        while os.path.exists(_STOP):
            time.sleep(0.01)
        if not os.path.exists(FOLDER):
            os._exit(0)


@contextlib.contextmanager
def harmless(what: str) -> Iterator[None]:
    """The probe's own failure, on some other release of a framework, must not become the script's."""
    try:
        yield
    except Exception as error:
        say(trouble=f"{what}: {type(error).__name__}: {str(error)[:200]}")


def after(owner: Any, name: str, then: Callable[..., None]) -> None:
    """Call `then` with the same arguments whenever that function has returned."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        then(*args, **kwargs)
        return result

    setattr(owner, name, watched)


def watch_setter(owner: Any, name: str) -> None:
    def called(*_: Any, **__: Any) -> None:
        frame = sys._getframe(2)
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "opweave.")):
            say(overridden=f"{name}() at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")

    after(owner, name, called)


def introduce(framework: str, **facts: Any) -> None:
    for name, given in _GIVEN.items():
        if os.environ.get(name) != given:
            say(overridden=f"os.environ[{name!r}]")
    say(framework=framework, ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)), **facts)


def after_import(watchers: Mapping[str, Callable[[Any], None]]) -> None:
    sys.meta_path.insert(0, _Finder(dict(watchers)))


class _Finder:
    def __init__(self, watchers: dict[str, Callable[[Any], None]]) -> None:
        self._watchers, self._finding = watchers, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._watchers or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader and not isinstance(spec.loader, type):
            after(spec.loader, "exec_module", self._loaded)
        return spec

    def _loaded(self, module: Any) -> None:
        if watcher := self._watchers.pop(module.__spec__.name, None):
            with harmless(f"watching {module.__name__}"):
                watcher(module)

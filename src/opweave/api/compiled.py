"""`opweave.compile`, and what it returns for functions, methods and modules."""

import copy
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

import torch

from opweave.api.arguments import check_schedule, check_threads
from opweave.capture.size_watch import SizeWatch
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.units import parse_bytes
from opweave.jit.function_step import FunctionStep
from opweave.reports.report import Report
from opweave.runtime.context import Settings

# By a closure's code, settings and objects: its latest function, and the state that all of them share.
_closures: dict[Hashable, tuple["weakref.ref[Any]", FunctionStep]] = {}


def compile(
    fn: Any = None,
    *,
    schedule: str = "auto",
    threads: int | None = None,
    memory_limit: int | str | None = None,
    strict: bool = False,
) -> Any:
    """Schedule a whole function, method or module, with any backward passes and optimizer steps inside it.

    A call means what calling `fn` means. The keywords are those of `TrainStep`. It also works as a decorator.
    """
    check_schedule(schedule, on_gpu=False)
    check_threads(threads)
    limit_bytes = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
    settings = Settings(schedule, threads, limit_bytes, bool(strict))
    return functools.partial(_compiled, settings=settings) if fn is None else _compiled(fn, settings)


def _compiled(fn: Any, settings: Settings) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(_compiled(fn.__func__, settings))
    if not callable(fn) or isinstance(fn, type):
        raise OpweaveError(f"opweave.compile takes a function, a method or a module, not {fn!r:.80}.")
    if isinstance(fn, torch.nn.Module):
        return _compiled_module(getattr(fn, "_orig_mod", fn), settings)
    return CompiledFunction(fn.__wrapped__ if isinstance(fn, Compiled) else fn, settings)  # type: ignore[attr-defined]


class Compiled:
    __slots__ = ()
    _opweave_step: FunctionStep

    @property
    def settled(self) -> bool:
        """True once a winner stands for the latest kind of call. It may still be raced again, if times change."""
        return self._opweave_step.settled

    def report(self) -> Report:
        """What scheduling has gained so far, and what ran eagerly. Print it, or use `save` or `to_dict`."""
        return self._opweave_step.report()

    def save_profile(self, path: FilePath) -> None:
        """Write the latest call's graph with its measured costs."""
        self.report().save_profile(path)

    def save_trace(self, path: FilePath) -> None:
        """Write the latest scheduled call as a Chrome trace, for Perfetto."""
        self.report().save_trace(path)

    def close(self) -> None:
        """Release threads and memory. The report stays, and later calls run eagerly."""
        self._opweave_step.close()


class _Callable(Compiled):
    __wrapped__: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It becomes part of its caller's graph.
            return self.__wrapped__(*args, **kwargs)
        return self._opweave_step(self.__wrapped__, args, kwargs)


class CompiledFunction(_Callable):
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        self._settings = settings
        self._opweave_step = _shared_step(function, settings) or _step_owned_by(self, settings)
        self._steps_by_instance: dict[int, FunctionStep] = {}

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        if instance is None or not isinstance(self.__wrapped__, FunctionType):
            return self
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self.__wrapped__, instance)
        steps, key = self._steps_by_instance, id(instance)
        if key not in steps:
            if not hasattr(type(instance), "__weakref__"):  # Its end cannot be noticed, so all share one state.
                return CompiledMethod(MethodType(self.__wrapped__, instance), self._opweave_step)
            steps[key] = _step_owned_by(instance, self._settings)
            weakref.finalize(instance, steps.pop, key, None).atexit = False
        return CompiledMethod(MethodType(self.__wrapped__, instance), steps[key])

    def __reduce__(self) -> Any:
        """A decorated function is found by its name. Any other copy starts afresh."""
        name = getattr(self, "__qualname__", "")
        home: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            home = getattr(home, part, None)
        return name if home is self else (CompiledFunction, (self.__wrapped__, self._settings))


class CompiledMethod(_Callable):
    def __init__(self, method: MethodType, step: FunctionStep) -> None:
        self.__wrapped__, self._opweave_step = method, step

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def _step_owned_by(owner: Any, settings: Settings) -> FunctionStep:
    step = FunctionStep(settings, sizes=SizeWatch())
    weakref.finalize(owner, step.release).atexit = False
    return step


def _shared_step(function: Any, settings: Settings) -> FunctionStep | None:
    """A closure for L-BFGS is defined anew for each step. Those over the same modules and optimizers are one."""
    if not isinstance(function, FunctionType) or function.__code__.co_argcount:
        return None
    owners = [function.__code__, *filter(_is_module_or_optimizer, map(_contents, function.__closure__ or ()))]
    key = (settings, *map(id, owners))
    earlier, step = _closures.get(key, (None, None))
    if earlier is not None and earlier() is function:  # The very same function, compiled a second time.
        return None
    if step is None or step.final_report:
        step = FunctionStep(settings, sizes=SizeWatch())
        for owner in owners:
            weakref.finalize(owner, _drop_closure, key).atexit = False
    _closures[key] = weakref.ref(function), step
    return step


def _drop_closure(key: Hashable) -> None:
    if entry := _closures.pop(key, None):
        entry[1].release()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


def _is_module_or_optimizer(value: Any) -> bool:
    return isinstance(value, torch.nn.Module | torch.optim.Optimizer)


def _compiled_module(module: torch.nn.Module, settings: Settings) -> torch.nn.Module:
    """An instance of a subclass that shares all of the module's attributes. Copies and slices of it are plain."""
    base: Any = type(module)

    class CompiledModule(Compiled, base):  # type: ignore[misc]
        __slots__ = ("_opweave_step", "_orig_mod")

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return base(*args, **kwargs)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return self._orig_mod(*args, **kwargs)
            return self._opweave_step(self._orig_mod, args, kwargs)

        def __reduce_ex__(self, _: Any) -> Any:
            return operator.getitem, ([self._orig_mod], 0)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return copy.deepcopy(self._orig_mod, memo)

    CompiledModule.__name__, CompiledModule.__qualname__ = base.__name__, base.__qualname__
    compiled = object.__new__(CompiledModule)
    own = {"__dict__": vars(module), "_orig_mod": module, "_opweave_step": _step_owned_by(compiled, settings)}
    for name, value in own.items():
        object.__setattr__(compiled, name, value)
    return compiled

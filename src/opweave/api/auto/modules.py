"""Sees each call of a module, and gives the outermost ones to their `Candidate`.

`Module.__call__` asks for `_compiled_call_impl`, which torch sets to None on the class. A descriptor takes that place,
so no model gets an attribute or a hook, and a call that it passes over has no frame of ours.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from opweave.api.auto.budget import Budget
from opweave.api.auto.candidate import Candidate
from opweave.api.auto.patches import Patches, must_stand_aside
from opweave.core.tracebacks import drop_own_frames

_is_compiling = torch.compiler.is_dynamo_compiling
_CALL = Module._wrapped_call_impl.__code__
# These do their work round the module that they hold.
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo", "torch.jit", "torch.fx")
Pair = tuple[Candidate, Candidate]  # Without gradients, and with them.


class ModuleWatch:
    def __init__(self, patches: Patches, budget: Budget) -> None:
        self._patches, self._budget = patches, budget
        self._by_structure: dict[Any, Pair] = {}
        self._by_id: dict[int, tuple[weakref.ref[Module], Pair | None]] = {}
        self._is_inside = False

    def begin(self) -> None:
        self._by_structure, self._by_id = {}, {}
        _Lookout.find = self._call_for
        self._patches.replace(Module, "_compiled_call_impl", _Lookout())

    def _call_for(self, module: Module) -> Callable[..., Any] | None:
        if self._is_inside or threading.get_ident() != self._patches.thread or sys._getframe(2).f_code is not _CALL:
            return None
        if not (module._modules or module._parameters):
            return None
        if (known := self._by_id.get(id(module))) is None:
            if must_stand_aside():
                return None
            known = self._by_id[id(module)] = self._reference_to(module), self._pair_for(module)
        candidate = known[1] and known[1][int(torch.is_grad_enabled())]
        return partial(self._call, candidate, module) if candidate and candidate.takes_calls else None

    def _reference_to(self, module: Module) -> "weakref.ref[Module]":
        return weakref.ref(module, partial(self._by_id.pop, id(module)))

    def _pair_for(self, module: Module) -> Pair | None:
        """Modules of one structure share their graphs, as the folds of a cross-validation or a model's layers can."""
        parts = _parts_of(module)
        own = (weight for part in parts for weight in part._parameters.values())
        weights = [weight for weight in own if type(weight) is torch.nn.Parameter]
        is_wrapper = any(kind.__module__.startswith(_WRAPPERS) for kind in type(module).__mro__)
        if is_wrapper or not all(weight.is_cpu and not weight.is_nested for weight in weights):
            return None
        structure = *map(type, parts), *(weight.shape for weight in weights)
        if structure not in self._by_structure:
            new = partial(Candidate, type(module).__name__, len(weights), self._budget)
            self._by_structure[structure] = new(has_gradients=False), new(has_gradients=True)
        return self._by_structure[structure]

    def _call(self, candidate: Candidate, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        self._is_inside = True
        try:
            if must_stand_aside() or (self._patches.has_stale_casts and torch.is_autocast_enabled("cpu")):
                return module._call_impl(*args, **kwargs)
            self._patches.before_call()
            return candidate.call(module, args, kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise
        finally:
            self._is_inside = False


def _parts_of(module: Module) -> list[Module]:
    """As `modules()`, but it runs none of the user's methods, such as `__hash__`."""
    found, waiting = {}, [module]
    while waiting:
        if id(part := waiting.pop()) not in found:
            found[id(part)] = part
            waiting += [child for child in part._modules.values() if isinstance(child, Module)]
    return list(found.values())


class _Lookout:
    """Dynamo traces `__get__` too, and can store a graph only if the object has no attributes of its own."""

    find: Any = None

    def __get__(self, module: Module | None, _: type | None = None) -> Any:
        if _is_compiling() or module is None:
            return None
        return _Lookout.find(module)

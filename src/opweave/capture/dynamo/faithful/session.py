"""Finds the moments in which Dynamo works for opweave, through our front ends or the user's `torch.compile`.

One hook stays in Dynamo, and it passes over other backends. All else is changed only while a frame is being traced,
under Dynamo's own lock.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, wraps
from types import CodeType
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.guards import GuardManager
from torch._dynamo import symbolic_convert
from torch._dynamo.convert_frame import CatchErrorsWrapper, ConvertFrameAssert, compile_lock
from torch._dynamo.eval_frame import OptimizeContext, TorchPatcher
from torch.distributions import Distribution

from opweave.capture.dynamo import detour
from opweave.capture.dynamo.analysis import GraphAnalysis
from opweave.capture.dynamo.blocks import stamping
from opweave.capture.dynamo.faithful import (
    callees,
    calls,
    collectives,
    conversion,
    derivatives,
    dictionaries,
    foresight,
    gradients,
    haste,
    identities,
    logs,
    objects,
    older_releases,
    patience,
    protocols,
    safeguards,
    scaling,
    scopes,
    steps,
)
from opweave.capture.dynamo.faithful.generators import leaving_generators_alone
from opweave.capture.dynamo.faithful.numbers import arithmetic, entry, items
from opweave.capture.dynamo.faithful.overriding import overriding, replaced
from opweave.capture.dynamo.quiet import quietly
from opweave.capture.dynamo.stored import tracing as stored_frames
from opweave.capture.size_watch import Outline
from opweave.capture.tracing_time import tracing

MOST_GRAPHS = 24  # Per function: training and evaluation, frozen layers, shapes, and so on.
# It notices a late `mark_dynamic`, which changes no result, at the cost of five failing look-ups for each tensor.
_CLEARS_WEAK_REFERENCES = "invalidate_compile_context_weakrefs"
_MARKING_GUARD = "add_dimension_marking_guard"
_SETTINGS: dict[str, Any] = {
    "enable_dynamo_decompositions": False,  # They round otherwise, through operators that only Inductor has.
    "use_recursive_dict_tags_for_guards": False,
    "use_lamba_guard_for_object_aliasing": False,  # Dynamo's spelling. Without it they are checked in C++.
    "skip_no_tensor_aliasing_guards_on_parameters": False,  # Two weights may be tied later.
    "enable_cpp_symbolic_shape_guards": False,  # Only Python can work out our numbers.
}
if torch.__version__ < "2.13":  # There this shortcut hides a change of `requires_grad`.
    _SETTINGS["skip_tensor_guards_with_matching_dict_tags"] = False
_MOST_FRAMES = 64
_ON_NUMBERS = (*entry.OVERRIDES, *arithmetic.OVERRIDES)
_ON_CALLS = (*calls.OVERRIDES, *callees.OVERRIDES, *collectives.OVERRIDES)
_ON_OBJECTS = (
    *objects.OVERRIDES,
    *identities.OVERRIDES,
    *dictionaries.OVERRIDES,
    *protocols.OVERRIDES,
    *older_releases.OVERRIDES,
    *logs.APPEND_OVERRIDES,
)
_FOR_SPEED = (*stamping.OVERRIDES, *haste.OVERRIDES)
_ALWAYS = (*_FOR_SPEED, *_ON_CALLS, *scopes.OVERRIDES, *_ON_OBJECTS, *_ON_NUMBERS, *detour.OVERRIDES)
_FOR_A_LOSS = (*_ALWAYS, *derivatives.OVERRIDES, *entry.COUNTER_OVERRIDES, *logs.OVERRIDES, *foresight.OVERRIDES)
_FOR_A_FUNCTION = (*_FOR_A_LOSS, *gradients.OVERRIDES, *steps.OVERRIDES, *scaling.OVERRIDES, *items.OVERRIDES)
# For the backend. Each gets a frame, and the object that stands for one call of `torch.compile`. False runs it plainly.
backends_conditions: list[Callable[[Any, Any], bool]] = []


@dataclass(eq=False)
class FunctionBackend:
    """Marks a backend whose graphs may hold backward passes and updates."""

    compile_graph: Callable[..., Any]
    earlier: Iterable[Outline]  # For `foresight.knowing`.
    stored_as: str | None  # Its name in the keys of stored frames. Without one, it neither loads nor stores them.
    traces: Counter[CodeType] = field(default_factory=Counter)  # That Dynamo has made for it, by frame.

    @property
    def has_had_enough(self) -> bool:
        """Each graph break makes new frames to trace, and so many pieces are too small to gain anything."""
        return self.traces.total() >= _MOST_FRAMES

    @property
    def most_traces(self) -> int:
        return max(self.traces.values(), default=0)

    def __call__(self, graph: torch.fx.GraphModule | GraphAnalysis, _: list[Any]) -> Any:
        return self.compile_graph(graph)


@cache
def install() -> None:
    initialise = OptimizeContext.__init__

    @wraps(initialise)
    def initialise_faithfully(self: OptimizeContext, callback: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(callback, CatchErrorsWrapper) or not _home_of(_backend_of(callback)).startswith("opweave."):
            return initialise(self, callback, *args, **kwargs)
        callback.__class__ = _FaithfulCallback
        with _keeping_validation():
            initialise(self, callback, *args, **kwargs)

    OptimizeContext.__init__ = initialise_faithfully  # type: ignore[method-assign]


def uninstall() -> None:
    """Unless the backend needs it. Our own front ends install it again, and those that exist go on working."""
    if install.cache_info().currsize and not backends_conditions:
        OptimizeContext.__init__ = OptimizeContext.__init__.__wrapped__  # type: ignore[method-assign, attr-defined]
        install.cache_clear()


def _backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return getattr(callback, "compiler_fn", callback)


def _is_users(backend: Any) -> bool:
    return _home_of(backend) == "opweave.api.backend"


def _home_of(backend: Any) -> str:
    return str(getattr(backend, "__module__", ""))


@contextlib.contextmanager
def _keeping_validation() -> Iterator[None]:
    """Dynamo's first use turns off the checks of torch.distributions, for good. Its other patches only stop tracing."""
    validates, was_patched = Distribution._validate_args, TorchPatcher.patch.cache_info().currsize
    try:
        yield
    finally:
        Distribution._validate_args = validates
        if not was_patched:
            TorchPatcher.patch.cache_clear()  # Another backend's first use must find it as it would have.


class _FaithfulCallback(CatchErrorsWrapper):
    @leaving_generators_alone
    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        backend = _backend_of(self)
        if plainly := conversion.runs_plainly(frame, self.hooks):
            return plainly
        if _is_users(backend) and not all(holds(frame, self.hooks) for holds in backends_conditions):
            return conversion.untraced()
        is_in_pieces = isinstance(backend, FunctionBackend) and not self._is_whole
        is_ours = is_in_pieces and frame.f_globals.get("__name__", "").startswith("opweave.")  # A TrainStep's code.
        if (
            steps.is_optimizers_own(frame)
            or is_ours
            or (isinstance(backend, FunctionBackend) and backend.has_had_enough)
        ):
            return conversion.untraced(traces_callees=isinstance(backend, FunctionBackend))
        with tracing.counting(), self._session(backend):
            converted = super().__call__(frame, *args, **kwargs)
        if isinstance(backend, FunctionBackend):
            backend.traces[frame.f_code] += converted.guarded_code is not None
        return converted

    @property
    def _is_whole(self) -> bool:
        return isinstance(self._torchdynamo_orig_backend, ConvertFrameAssert)

    @contextlib.contextmanager
    def _session(self, backend: Any) -> Iterator[None]:
        is_users = _is_users(backend)
        is_whole = self._is_whole
        config = torch._dynamo.config
        settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        overrides = _ALWAYS
        if not is_users:
            settings |= _settings_for_a_step(is_whole)
            overrides = _FOR_A_LOSS
        if isinstance(backend, FunctionBackend):
            overrides = (*_FOR_A_FUNCTION, *foresight.knowing(backend.earlier))
        if stored_as := "backend" if is_users else getattr(backend, "stored_as", None):
            overrides += stored_frames.overrides(f"{stored_as}, whole: {is_whole}", backend)
        overrides += safeguards.overrides(is_users, is_whole, isinstance(backend, FunctionBackend))
        if is_users:
            overrides += patience.OVERRIDES
        if hasattr(config, _CLEARS_WEAK_REFERENCES):  # `swap_tensors` refuses a tensor that has any.
            settings[_CLEARS_WEAK_REFERENCES] = True
        settings["trace_numpy"] = False  # Dynamo would put torch in the place of NumPy, random stream included.
        with compile_lock, config.patch(settings), quietly(), contextlib.ExitStack() as stack:
            stack.enter_context(overriding(overrides))
            stack.enter_context(replaced(symbolic_convert, "compare_op_handlers", arithmetic.COMPARISONS))
            if not is_users and hasattr(GuardManager, _MARKING_GUARD):
                stack.enter_context(replaced(GuardManager, _MARKING_GUARD, lambda *_: None))
            yield


def _settings_for_a_step(is_whole: bool) -> dict[str, Any]:
    # transformers warns once from inside its forward passes, which would otherwise break the graph.
    library = sys.modules.get("transformers.utils.logging")
    loggers = [getattr(library, name) for name in ("warning_once", "info_once") if hasattr(library, name)]
    return {
        "allow_rnn": True,
        "suppress_errors": not is_whole,  # Earlier pieces have run by then, so the step cannot start again.
        "record_runtime_overhead": False,  # Marks for the profiler, which every call pays for.
        "recompile_limit": MOST_GRAPHS,
        "ignore_logging_functions": {*torch._dynamo.config.ignore_logging_functions, *loggers},
    }

"""Drives Dynamo, which turns Python into graphs and guards them against changes."""

import inspect
import traceback
import types
import weakref
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import eval_frame
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException
from torch._guards import TracingContext
from torch.fx import GraphModule

from opweave.capture.dynamo.break_reasons import may_be_users_error, summary_of
from opweave.capture.dynamo.faithful.overriding import overriding
from opweave.capture.dynamo.faithful.session import MOST_GRAPHS, FunctionBackend, install
from opweave.capture.dynamo.graph_owner import GraphOwner
from opweave.capture.dynamo.shortcut import Shortcut
from opweave.capture.errors import UncapturableError
from opweave.capture.loss import loss_of
from opweave.capture.size_watch import Outline

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
_serial_numbers = count()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return loss.view_as(loss)


def _marked_loss(loss_fn: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    result = loss_fn(model, *args, **kwargs)
    loss = loss_of(result)
    return result, _mark_loss(loss) if isinstance(loss, torch.Tensor) else None


def loss_position(module: GraphModule) -> int | None:
    """Which of a `CompiledLoss` graph's outputs is the loss."""
    outputs = module.graph.output_node().args[0]
    return next((i for i, node in enumerate(outputs) if getattr(node, "target", None) is _mark_loss), None)  # type: ignore[arg-type]


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _without_debugging(original: Any, backend: Any) -> Any:
    """Dynamo's wrapper for its minifier takes longer to import than a stored graph takes to load."""
    is_ours = isinstance(getattr(backend, "compiler_fn", None), FunctionBackend)
    return backend if is_ours else original(backend)


def _without_patching(original: Any, context: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would wrap optimizers, `torch.jit` and `Module.__init__` for good. One whole module needs none of it."""
    original(context, *args, **kwargs | {"patch_fn": lambda: None, "on_enter": lambda: None})


_LEAVING_TORCH_AS_IT_IS = [(eval_frame._TorchDynamoContext, "__init__", _without_patching)]


class Entrance:
    """The way into Dynamo for a template's calls: as one graph, or in pieces with Python between them."""

    def __init__(self, template: Any, backend: Backend, whole: bool, leaves_no_patch: bool = False) -> None:
        # Dynamo keeps graphs on the code object, and what it has learnt about shapes under the code's name.
        name = f"{template.__name__}_{next(_serial_numbers)}"
        function = types.FunctionType(template.__code__.replace(co_name=name), template.__globals__)
        options = (
            {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
        )
        install()
        overrides = _LEAVING_TORCH_AS_IT_IS if leaves_no_patch else []
        with compile_lock, overriding([(eval_frame, "get_compiler_fn", _without_debugging), *overrides]):
            self._compiled = torch.compile(function, backend=backend, fullgraph=whole, **options)  # type: ignore[call-overload]
        self._plain = template
        self._code, self.is_whole = function.__code__, whole
        self._shortcut = Shortcut(function) if whole else None
        self._remove_from_cache = weakref.finalize(self, torch._dynamo.eval_frame.remove_from_cache, self._code)
        self._remove_from_cache.atexit = False

    def through_dynamo(self, *arguments: Any) -> Any:
        """If it raises `UncapturableError`, nothing has run."""
        if _is_dynamo_off():
            return self._plain(*arguments)
        try:
            return self._compiled(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            if not self.is_whole:
                raise
            raise _explained(error) from error

    def close(self) -> None:
        self._shortcut = None
        self._remove_from_cache()


class CompiledLoss(Entrance):
    """Of `loss_fn` alone, for a pipeline, which makes the passes itself. The graph's results are not read."""

    def __init__(self, backend: Backend) -> None:
        self._owner = GraphOwner(backend)
        super().__init__(_marked_loss, self._owner.weak_backend(), whole=True)

    def __call__(self, loss_fn: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = {"loss_fn": loss_fn, "model": model, "args": args, "kwargs": kwargs}
        captured = self._shortcut and self._shortcut.find(arguments)
        return (captured or self.through_dynamo)(loss_fn, model, args, kwargs)[0]


class CompiledCall(Entrance):
    """Of any function, with its backward passes and updates. Calls take (function, args, kwargs)."""

    def __init__(
        self,
        compile_graph: Callable[[Any], Any],
        whole: bool,
        earlier: Iterable[Outline],
        stored_as: str | None,
        leaves_no_patch: bool = False,
    ) -> None:
        """`earlier` describes calls that Dynamo may not have seen. It may grow."""
        self._owner = GraphOwner(compile_graph)
        self.backend = FunctionBackend(self._owner.weak_backend(), earlier, stored_as)
        super().__init__(_call, self.backend, whole, leaves_no_patch)
        if not whole:  # It would be traced only as far as the first break, and then the function from its start again.
            torch._dynamo.eval_frame.skip_code(self._code)

    def find(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """What to call in the place of `through_dynamo`, if its guards hold."""
        arguments = {"function": function, "args": args, "kwargs": kwargs}
        return self._shortcut.find(arguments) if self._shortcut else None

    def what_changed(self, function: Callable[..., Any], args: Any, kwargs: Any) -> str:
        arguments = {"function": function, "args": args, "kwargs": kwargs}
        return self._shortcut.failing_guard(arguments) if self._shortcut else ""

    @staticmethod
    def is_nested() -> bool:
        """Whether the caller runs inside another compiled function."""
        return get_eval_frame_callback() not in (None, False)


def _is_dynamo_off() -> bool:
    """Asked for one graph, it would then raise, in some cases after the function has run."""
    is_traced_by_another = torch.jit.is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return bool(torch._dynamo.config.disable or torch._C._len_torch_dispatch_stack() or is_traced_by_another)


def _explained(error: Exception) -> UncapturableError:
    if isinstance(error, FailOnRecompileLimitHit):
        return UncapturableError(f"it keeps changing, and has been captured {MOST_GRAPHS} times", worth_pieces=False)
    if isinstance(error, BackendCompilerFailed):
        if isinstance(inner := error.inner_exception, UncapturableError):
            return inner
        return UncapturableError(f"capture failed on torch {torch.__version__} ({inner!r})", worth_pieces=False)
    return UncapturableError(summary_of(error), maybe_users_error=may_be_users_error(error))


def running_functions() -> set[tuple[str, str, int]]:
    """The file, name and first line of each caller."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return {(code.co_filename, code.co_name, code.co_firstlineno) for code in codes}


def is_traced_faithfully() -> bool:
    """For a backend: whether Dynamo has our overrides, as it has unless another backend calls ours."""
    return any(frame.f_globals.get("__name__") == install.__module__ for frame, _ in traceback.walk_stack(None))


def has_fixed_a_size() -> bool:
    """For a backend: whether Dynamo had a symbol for a size that changes, and the code needed its value."""
    shapes = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    fixed = [symbol for symbol, value in shapes.replacements.items() if value.is_number]  # type: ignore[union-attr]
    return any(".size()" in source.name for symbol in fixed for source in shapes.var_to_sources.get(symbol, ()))  # type: ignore[union-attr]

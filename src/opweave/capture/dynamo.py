"""Drives Dynamo, which turns Python into graphs and guards them against changes."""

import inspect
import traceback
import types
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException, TorchRuntimeError
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from opweave.capture.errors import UncapturableError
from opweave.capture.faithful.session import MOST_GRAPHS, FunctionBackend, install
from opweave.capture.hooks import is_torchs_own
from opweave.capture.loss import loss_of
from opweave.capture.places import users_line
from opweave.capture.shortcut import Shortcut

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
WATCHED = (
    "calls under anomaly detection, forward-mode AD, a dispatch or function mode, "
    "saved-tensor hooks (such as an outer checkpoint), or a replaced backward()"
)
_serial_numbers = count()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _mark_loss(loss: torch.Tensor) -> torch.Tensor:
    return loss.view_as(loss)


def _whole_step(loss_fn: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    result = loss_fn(model, *args, **kwargs)
    loss = loss_of(result)
    return result, _mark_loss(loss) if isinstance(loss, torch.Tensor) else None


def _step_in_pieces(loss_fn: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return loss_fn(model, *args, **kwargs), None


def loss_position(module: GraphModule) -> int | None:
    """Which of a whole step's outputs is the loss."""
    outputs = module.graph.output_node().args[0]
    return next((i for i, node in enumerate(outputs) if getattr(node, "target", None) is _mark_loss), None)  # type: ignore[arg-type]


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Entrance:
    """The way into Dynamo for a template's calls: as one graph, or in pieces with Python between them."""

    def __init__(self, template: Any, backend: Backend, whole: bool) -> None:
        # Dynamo keeps graphs on the code object, and what it has learnt about shapes under the code's name.
        name = f"{template.__name__}_{next(_serial_numbers)}"
        function = types.FunctionType(template.__code__.replace(co_name=name), template.__globals__)
        options = (
            {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
        )
        install()
        self._compiled = torch.compile(function, backend=backend, fullgraph=whole, **options)  # type: ignore[call-overload]
        self._code, self.is_whole = function.__code__, whole
        self._shortcut = Shortcut(function) if whole else None

    def through_dynamo(self, *arguments: Any) -> Any:
        """If it raises `UncapturableError`, nothing has run."""
        try:
            return self._compiled(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            if not self.is_whole:
                raise
            raise _explained(error) from error

    def close(self) -> None:
        self._shortcut = None
        torch._dynamo.eval_frame.remove_from_cache(self._code)


class CompiledLoss(Entrance):
    def __init__(self, backend: Backend, whole: bool) -> None:
        super().__init__(_whole_step if whole else _step_in_pieces, backend, whole)

    def __call__(self, loss_fn: Callable[..., Any], model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = {"loss_fn": loss_fn, "model": model, "args": args, "kwargs": kwargs}
        captured = self._shortcut and self._shortcut.find(arguments)
        return (captured or self.through_dynamo)(loss_fn, model, args, kwargs)[0]


class CompiledCall(Entrance):
    """Of any function, with its backward passes and updates. Calls take (function, args, kwargs)."""

    def __init__(
        self, compile_graph: Callable[[GraphModule], Callable[..., Any]], whole: bool, earlier: Mapping[str, Any]
    ) -> None:
        """`earlier` is the `outline_of` a call that Dynamo has not seen."""
        self.backend = FunctionBackend(compile_graph, {f"L{name}": value for name, value in earlier.items()})
        super().__init__(_call, self.backend, whole)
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


def _explained(error: Exception) -> UncapturableError:
    if isinstance(error, FailOnRecompileLimitHit):
        return UncapturableError(f"it keeps changing, and has been captured {MOST_GRAPHS} times", worth_pieces=False)
    if isinstance(error, BackendCompilerFailed):
        if isinstance(inner := error.inner_exception, UncapturableError):
            return inner
        return UncapturableError(f"capture failed on torch {torch.__version__} ({inner!r})", worth_pieces=False)
    reason = _summary(str(error), getattr(error, "real_stack", None) or ())
    raises = isinstance(error, TorchRuntimeError) or "exception" in reason.lower()
    return UncapturableError(reason, maybe_users_error=raises)


def _summary(message: str, stack: Iterable[traceback.FrameSummary]) -> str:
    frames = [(frame.filename, frame.lineno) for frame in stack]
    line = users_line(frames)
    own_line = users_line(frame for frame in frames if "-packages/" not in frame[0])
    cause = message.strip().partition("\n")[0]
    if "Could not guard on data-dependent" in cause:
        cause = "it branches on a tensor's value"
    origin = f" (called from {own_line})" if own_line not in ("", line) else ""
    return f"{cause[:160]}, at {line}{origin}" if line else cause[:160]


def graph_break_of(module: GraphModule) -> str | None:
    """Why the graph ends before its function does."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or "DDPOptimizer" in reason.reason:  # DDP's cuts leave nothing out.
        return None
    return _summary(reason.reason, reason.user_stack)


def code_being_compiled() -> set[tuple[str, str]]:
    """(file, name) of the function that Dynamo is compiling, and of its callers."""
    found = {(frame.f_code.co_filename, frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)}
    context = TracingContext.try_get()
    return found | {(code.co_filename, code.co_name) for code in getattr(context, "traced_code", ())}


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_being_watched() -> bool:
    """Whether something expects to see each operator or saved tensor, which the executor would hide from it."""
    saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    carries_tangents = torch.autograd.forward_ad._current_level >= 0
    modes = torch._C._len_torch_dispatch_stack()
    return bool(modes or saved_tensor_hooks or carries_tangents or torch.is_anomaly_enabled())


def is_backward_watched() -> bool:
    """A whole step never calls `backward()`, so neither a replacement nor a function mode would see it."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else ()
    is_replaced = not (is_torchs_own(torch.Tensor.backward) and is_torchs_own(torch.autograd.backward))
    return is_being_watched() or is_replaced or any(type(mode) is not DeviceContext for mode in modes)


def backward_is_partial() -> bool:
    """Whether the running backward pass asks for chosen gradients, as `torch.autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def backward_number() -> int:
    return int(torch._C._current_graph_task_id())

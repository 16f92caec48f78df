"""What becomes of a frame that Dynamo cannot trace, or has traced too often. No error of Dynamo's reaches the user.

Where the whole call is one graph of ours, nothing has run, and the front end chooses another route. Elsewhere Python
runs the frame itself, and so raises the user's own error if there is one.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.exc import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    InternalTorchDynamoError,
    TorchDynamoException,
    Unsupported,
)
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

from opweave.capture.dynamo.break_reasons import is_about_numpy, may_be_users_error, summary_of
from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.user_warnings import warn_user
from opweave.core.errors import OpweaveError

# Bad batches explain a few failures, above all in a function that has graphs. After these it is Dynamo that fails.
_MOST_FAILURES, _MOST_FAILURES_BESIDE_GRAPHS = 2, 16
_DEPARTURE = "It must run as in eager."


@dataclass
class _History:
    """Of one call of `torch.compile`. Dynamo counts by code, which all the models of a sweep share."""

    graphs: WeakKeyDictionary[torch.nn.Module, Counter[CodeType]] = field(default_factory=WeakKeyDictionary)
    graphs_without_model: Counter[CodeType] = field(default_factory=Counter)
    failures: Counter[CodeType] = field(default_factory=Counter)
    plain: set[CodeType] = field(default_factory=set)  # Under `fullgraph=True`: those that need a graph break.

    def graphs_for(self, frame: Any) -> Counter[CodeType]:
        model = model_in(frame)
        is_usable = model is not None and isinstance(model, Hashable)
        return self.graphs.setdefault(model, Counter()) if is_usable else self.graphs_without_model  # type: ignore[arg-type]


def model_in(frame: Any) -> torch.nn.Module | None:
    """The first among its arguments."""
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]
    return next((value for value in values if issubclass(type(value), torch.nn.Module)), None)


def _history_of(hooks: Any) -> _History:
    """Dynamo's hooks are the one object that lasts as long as the compiled function, also under DDP."""
    return vars(hooks).setdefault("_opweave_history", _History())  # type: ignore[no-any-return]


def runs_plainly(frame: Any, hooks: Any) -> ConvertFrameReturn | None:
    """Ask before tracing."""
    return untraced() if frame.f_code in _history_of(hooks).plain else None


def _convert(
    is_users: bool, original: Any, converter: Any, frame: Any, entry: Any, hooks: Any, state: Any, **options: Any
) -> Any:
    history, code = _history_of(hooks), frame.f_code
    is_our_whole_call = converter._one_graph and not is_users
    graphs = history.graphs_without_model if is_our_whole_call else history.graphs_for(frame)
    may_trace = graphs[code] < config.recompile_limit
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit if may_trace else config.recompile_limit):
            converted = original(converter, frame, entry, hooks, state, **options)
    except Exception as error:
        if "_id" in state:  # Dynamo also stops after so many attempts, and bad batches must not use them up.
            convert_frame.FRAME_COMPILE_COUNTER[state["_id"]] -= 1
        if is_our_whole_call:
            if isinstance(error, TorchDynamoException | FailOnRecompileLimitHit):
                raise
            raise InternalTorchDynamoError(f"{type(error).__name__}: {error}") from error
        if (instead := _instead_of(error, history, code, converter._one_graph, graphs[code] > 0)) is None:
            raise
        return instead
    graphs[code] += converted.guarded_code is not None
    return converted


def _instead_of(
    error: Exception, history: _History, code: CodeType, is_fullgraph: bool, has_graphs: bool
) -> ConvertFrameReturn | None:
    """None if the error is Dynamo's to handle, or one that the user has asked for."""
    cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
    if isinstance(cause, OpweaveError | Warning | FailOnRecompileLimitHit):
        return None
    if "recompile limit" in str(error).partition("\n")[0]:
        warn_user(
            f"opweave runs {code.co_name}() eagerly wherever its graphs so far do not fit: it keeps changing, and has "
            "been traced as often as torch._dynamo.config.recompile_limit and accumulated_recompile_limit allow. "
            'TORCH_LOGS="recompiles" shows what changes.'
        )
        return None
    is_break = isinstance(error, Unsupported) and not may_be_users_error(error)
    if is_break and is_fullgraph and (_DEPARTURE in str(error) or is_about_numpy(str(error))):
        history.plain.add(code)
        warn_user(
            f"opweave runs {code.co_name}() eagerly, since a graph's results may differ from eager's: "
            f"{summary_of(error)}. Without fullgraph=True the rest of it would be scheduled."
        )
        return untraced()
    if is_break:
        return None
    if isinstance(error, BackendCompilerFailed) and not history.failures[code]:
        warn_user(f"opweave runs {code.co_name}() eagerly: capture failed on torch {torch.__version__} ({cause!r}).")
    history.failures[code] += 1
    if history.failures[code] <= (_MOST_FAILURES_BESIDE_GRAPHS if has_graphs else _MOST_FAILURES):
        return untraced()
    if is_fullgraph:
        history.plain.add(code)
        return untraced()
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT))


def untraced(traces_callees: bool = False) -> ConvertFrameReturn:
    """For this call only. Under `fullgraph=True`, newer releases raise after a call with no frame counted."""
    with contextlib.suppress(AttributeError):
        set_count = torch._C._dynamo.eval_frame.set_fullgraph_compiled_frame_count
        if set_count(-1) >= 0:
            set_count(1)
    callees = FrameAction.DEFAULT if traces_callees else FrameAction.SKIP
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, callees), apply_to_code=False)


def overrides(is_users: bool) -> tuple[Override, ...]:
    """`is_users` if the user has called `torch.compile`."""
    return ((convert_frame.ConvertFrameAssert, "__call__", partial(_convert, is_users)),)

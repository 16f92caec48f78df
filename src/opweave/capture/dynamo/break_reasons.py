"""Reads Dynamo's account of why it has stopped tracing."""

import re
import traceback
from collections.abc import Iterable

from torch._dynamo.exc import Unsupported
from torch._dynamo.graph_break_hints import USER_ERROR
from torch.fx import GraphModule

from opweave.capture.places import users_line

_DATA_DEPENDENT = re.compile(r"Could not (guard on|extract specialized integer from) data-dependent")
_SKIPPED_FUNCTION = re.compile(r"module: ([\w.]+), qualname: ([\w.]+)")
_FAILED_ON_FAKE_TENSORS = re.compile(r"failed to run FX node with fake tensors: .*?: got (\w+Error\(.*)", re.DOTALL)
_RAISES = re.compile(r"[Ee]xception|[A-Z]\w+Error|[Aa]ssert\w* (fail|error)|bind arguments|takes no|[Ww]rong number")


def may_be_users_error(error: BaseException) -> bool:
    """Whether eager may raise too. Then only running it tells, and the next call may well be traced."""
    message = str(error)
    cause = message.strip().partition("\n")[0]
    if _DATA_DEPENDENT.search(cause):
        return False
    return not isinstance(error, Unsupported) or USER_ERROR[0] in message or _RAISES.search(cause) is not None


def is_about_numpy(message: str) -> bool:
    """Dynamo would trace NumPy's calls, with torch in its place, if we let it."""
    return "numpy" in message.lower().partition("from user code")[0]


def summary_of(error: BaseException) -> str:
    return summary(str(error), getattr(error, "real_stack", None) or getattr(error.__cause__, "real_stack", None) or ())


def summary(message: str, stack: Iterable[traceback.FrameSummary]) -> str:
    frames = [(frame.filename, frame.lineno) for frame in stack]
    line = users_line(frames)
    own_line = users_line(frame for frame in frames if "-packages/" not in frame[0])
    cause = message.strip().partition("\n")[0]
    if _DATA_DEPENDENT.search(cause):
        cause = "it branches on a tensor's value"
    elif failure := _FAILED_ON_FAKE_TENSORS.search(message):
        cause = "tracing raised " + failure[1].partition("\n")[0]
    elif "trace_numpy" in cause:
        cause = "it calls NumPy"
    elif "marked as skipped" in cause and (named := _SKIPPED_FUNCTION.search(message)):
        cause = f"it calls {named[1].lstrip('_')}.{named[2]}, which Dynamo cannot trace"
    origin = f" (called from {own_line})" if own_line not in ("", line) else ""
    return f"{cause[:160]}, at {line}{origin}" if line else cause[:160]


def graph_break_of(module: GraphModule) -> str | None:
    """Why the graph ends before its function does."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or "DDPOptimizer" in reason.reason:  # DDP's cuts leave nothing out.
        return None
    return summary(reason.reason, reason.user_stack)

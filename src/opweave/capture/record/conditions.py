"""Checks on a tensor's values that are operators of the program: the step stays whole, and raises before any update."""

import builtins

import torch

from opweave.capture.record.recorder import CPU, active_recorder


def require(condition: torch.Tensor, shown: torch.Tensor | None, error: str, message: str) -> None:
    """Raise the built-in `error` unless all of `condition` holds. `message` may have `{shape}` and `{values}`."""
    recorder = active_recorder()
    if recorder is not None and recorder.device == CPU:
        torch.ops.opweave.require(condition, None if shown is None else shown.detach(), error, message)
    elif not condition._is_all_true():
        _fail(shown, error, message)


def require_assertion(condition: torch.Tensor, message: str) -> None:
    """For an `assert` on a tensor, which Dynamo would have raise a RuntimeError."""
    if condition.numel() != 1:
        bool(condition)  # It raises.
    require(condition.bool(), None, "AssertionError", str(message))


def _fail(shown: torch.Tensor | None, error: str, message: str) -> None:
    if shown is not None:
        message = message.replace("{shape}", str(tuple(shown.shape))).replace("{values}", str(shown.detach()))
    raise getattr(builtins, error)(message)


_LIBRARY = torch.library.Library("opweave", "FRAGMENT")
_LIBRARY.define("fail(Tensor? shown, str error, str message) -> ()")
_LIBRARY.impl("fail", _fail, "CompositeExplicitAutograd")

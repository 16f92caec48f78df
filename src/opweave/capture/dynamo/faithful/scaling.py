"""Traces a GradScaler as far as it needs no tensor's value. Dynamo does not look inside its methods."""

from typing import Any

import torch
from torch._dynamo.variables import UserFunctionVariable, UserMethodVariable
from torch.amp import GradScaler

from opweave.capture.dynamo.faithful.departure import Args, DepartureError, Kwargs, Override, inline, parts_of_method
from opweave.capture.errors import OPTIMIZER


def _is_enabled(scaler: GradScaler) -> bool:
    return scaler._enabled


def _has_a_scale(scaler: GradScaler) -> bool:
    return scaler._scale is not None


def _scaled(scaler: Any, outputs: torch.Tensor) -> Any:
    return outputs * scaler._scale.to(outputs.device)


def _unscaled(scaler: GradScaler, outputs: Any) -> Any:
    return outputs


def _plain_step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _one(scaler: GradScaler) -> float:
    return 1.0


_WHEN_DISABLED: dict[str, Any] = {
    "scale": _unscaled,
    "step": _plain_step,
    "unscale_": _nothing,
    "update": _nothing,
    "get_scale": _one,
}


def _call_method(original: Any, method: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    function, scaler = parts_of_method(method)
    name = function.__name__
    if function.__module__ != GradScaler.__module__ or name not in _WHEN_DISABLED:
        return original(method, tx, args, kwargs)
    if not inline(tx, _is_enabled, scaler).as_python_constant():
        return tx.inline_user_function_return(UserFunctionVariable(_WHEN_DISABLED[name]), [scaler, *args], kwargs)
    if name == "scale" and args and args[0].is_tensor() and inline(tx, _has_a_scale, scaler).as_python_constant():
        return inline(tx, _scaled, scaler, *args)
    raise DepartureError(f"{OPTIMIZER}GradScaler.{name}() runs in Python")


OVERRIDES: tuple[Override, ...] = ((UserMethodVariable, "call_function", _call_method),)

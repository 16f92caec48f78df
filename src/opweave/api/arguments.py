"""Checks what the user passes to `TrainStep` and `compile`. Uses only public parts of torch."""

import math
from typing import Any

import torch

from opweave.core.errors import OpweaveError
from opweave.planners.auto import SCHEDULES

_MOST_THREADS = 1024
_GPU_SCHEDULES = ("auto", "serial", "multi-stream")


def checked_model(model: Any) -> torch.nn.Module:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        raise OpweaveError(
            f"TrainStep takes the plain model, not a {type(model).__name__} wrapper, whose hooks it would bypass. "
            "Pass parallel=opweave.DataParallel() instead."
        )
    if not isinstance(model, torch.nn.Module):
        raise OpweaveError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return model


def checked_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers or not all(hasattr(item, "param_groups") and hasattr(item, "step") for item in optimizers):
        raise OpweaveError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r:.80}.")
    seen: set[int] = set()
    for item in optimizers:
        if isinstance(item, torch.optim.LBFGS):
            raise OpweaveError(
                "LBFGS evaluates the loss many times per step. Keep its closure, under @opweave.compile."
            )
        own = {id(parameter) for group in item.param_groups for parameter in group["params"]}
        if own & seen:
            raise OpweaveError("The optimizers share a parameter; each parameter may belong to one of them only.")
        seen |= own
    return optimizers


def check_options(
    loss_fn: Any, clip_grad_norm: Any, accumulate: Any, grad_scaler: Any, threads: Any, timeout_s: Any
) -> None:
    if not callable(loss_fn):
        raise OpweaveError(f"loss_fn must be callable as loss_fn(model, *batch), not {type(loss_fn).__name__}.")
    if grad_scaler is not None and not isinstance(grad_scaler, torch.amp.GradScaler):
        raise OpweaveError(f"grad_scaler must be a torch.amp.GradScaler, not {type(grad_scaler).__name__}.")
    _check_count("accumulate", accumulate, math.inf)
    check_threads(threads)
    for name, value in (("clip_grad_norm", 1 if clip_grad_norm is None else clip_grad_norm), ("timeout_s", timeout_s)):
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise OpweaveError(f"{name} must be a positive number, not {value!r}.")


def check_threads(threads: Any) -> None:
    if threads is not None:
        _check_count("threads", threads, _MOST_THREADS)


def check_schedule(schedule: Any, on_gpu: bool) -> None:
    if schedule not in (choices := _GPU_SCHEDULES if on_gpu else SCHEDULES):
        device = "GPU" if on_gpu else "CPU"
        raise OpweaveError(f"On a {device}, schedule must be one of {', '.join(map(repr, choices))}, not {schedule!r}.")


def _check_count(name: str, value: Any, most: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        limit = "" if most == math.inf else f" up to {most}"
        raise OpweaveError(f"{name} must be a positive whole number{limit}, not {value!r}.")

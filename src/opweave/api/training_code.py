"""The few lines of training code that a TrainStep passes to the compiled function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.loss import loss_of
from opweave.runtime.results import check_loss


class TrainingCode:
    """Dynamo traces `__call__`, and guards the attributes. Call it outside autocast."""

    def __init__(self, model: torch.nn.Module, loss_fn: Callable[..., Any], max_norm: float | None) -> None:
        self.trained_model, self.loss_fn, self.max_norm = model, loss_fn, max_norm
        self.optimizers: Sequence[Optimizer] = ()  # None of them if the caller clears, clips and updates.
        self.loss_scale: torch.Tensor | None = None  # A tensor, so that a new value needs no new trace.
        self.autocasts: tuple[tuple[str, torch.dtype, bool], ...] = ()  # Those round the step's call.

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, torch.Tensor | None]:
        """Returns the result of `loss_fn`, and the gradients' norm if it has clipped them."""
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        result = self._forward(self.autocasts, args, kwargs)
        loss = loss_of(result)
        check_loss(loss)
        (loss if self.loss_scale is None else loss * self.loss_scale).backward()
        norm = None
        if self.optimizers and self.max_norm is not None:
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            norm = torch.nn.utils.clip_grad_norm_([item for group in groups for item in group["params"]], self.max_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return result, norm

    def _forward(self, autocasts: Sequence[tuple[str, torch.dtype, bool]], args: Any, kwargs: Any) -> Any:
        if not autocasts:
            return self.loss_fn(self.trained_model, *args, **kwargs)
        device_type, dtype, caches = autocasts[0]
        with torch.autocast(device_type, dtype, cache_enabled=caches):
            return self._forward(autocasts[1:], args, kwargs)

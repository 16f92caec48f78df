"""What a TrainStep does with its optimizers: zeroing, scaling, and the updates that no graph holds."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from opweave.capture.errors import OPTIMIZER
from opweave.capture.optimizers import mark_stepped, why_not_native, zero_gradients
from opweave.distributed.local import Applied
from opweave.runtime.autocast import without_autocast
from opweave.runtime.updates import parameters_of, step_optimizers


class Updater:
    def __init__(
        self, optimizers: Sequence[Optimizer], max_norm: float | None, scaler: torch.amp.GradScaler | None
    ) -> None:
        self.optimizers, self.max_norm = optimizers, max_norm
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.updated = False
        self.grad_norm: torch.Tensor | None = None

    def zero_gradients(self) -> None:
        for optimizer in self.optimizers:
            zero_gradients(optimizer)

    def loss_scale(self) -> float:
        if self.scaler is None:
            return 1.0
        return float(self.scaler.scale(torch.ones((), device=parameters_of(self.optimizers)[0].device)))

    def scale_gradients(self, factor: float) -> None:
        for parameter in parameters_of(self.optimizers):
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    def finish(self, applied: Applied, with_kernel: bool) -> tuple[int, int]:
        """Returns how many parameters the executor's kernel updated, and how many the optimizers' own `step()`."""
        torch.clear_autocast_cache()  # Around a whole loop, autocast would go on using casts of the old weights.
        if applied.is_complete:
            for optimizer in self.optimizers:
                mark_stepped(optimizer)
            self.grad_norm, self.updated = applied.grad_norm, True
            return 0, 0
        with without_autocast():
            self._clip(applied.grad_norm)
            try:
                if self.scaler:
                    self.updated = self._step_with(self.scaler)
                    by_kernel, by_optimizer = 0, len(parameters_of(self.optimizers))
                else:
                    by_kernel, by_optimizer = step_optimizers(self.optimizers, with_kernel)
                    self.updated = True
            except Exception as error:
                error.add_note("opweave: raised while updating, so the step may be partly applied.")
                raise
        return by_kernel, by_optimizer

    def reasons_for_eager(self, has_executor: bool) -> list[str]:
        reasons = list(filter(None, map(why_not_native, self.optimizers))) if has_executor else []
        if self.scaler:
            reasons.append("the gradient scaler calls its step()")
        return [OPTIMIZER + reason for reason in reasons]

    def _clip(self, known_norm: torch.Tensor | None) -> None:
        if self.scaler:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        self.grad_norm = known_norm
        if self.max_norm is not None and known_norm is None:
            self.grad_norm = torch.nn.utils.clip_grad_norm_(parameters_of(self.optimizers), self.max_norm)

    def _step_with(self, scaler: torch.amp.GradScaler) -> bool:
        scale = scaler.get_scale()
        for optimizer in self.optimizers:
            scaler.step(optimizer)
        scaler.update()
        return bool(scaler.get_scale() >= scale)  # It shrinks exactly when a step was skipped.

"""Runs a step's passes in plain PyTorch. It works with any torch release."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opweave.capture.loss import loss_of
from opweave.capture.places import name_place, place_of_error
from opweave.capture.private_api import is_compiled_in_place
from opweave.core.errors import OpweaveError
from opweave.runtime.autocast import without_autocast
from opweave.runtime.results import check_loss, scaled


class EagerRunner:
    def __init__(self, model: torch.nn.Module, loss_fn: Callable[..., Any]) -> None:
        self.model, self.loss_fn = model, loss_fn

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_scale: float) -> Any:
        """Both passes. Returns the result of `loss_fn`."""
        try:
            result = self.forward(args, kwargs)
            check_loss(loss := loss_of(result))
            with without_autocast():
                loss.backward(scaled(torch.ones_like(loss), loss_scale))
        except Exception as error:
            if not isinstance(error, OpweaveError):
                name_place(error, place_of_error(error, self.model))
            raise
        return result

    def evaluate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch.no_grad():
            return self.loss_fn(self.model, *args, **kwargs)

    def forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if is_compiled_in_place(self.model):  # That must not pass for eager.
            with torch.compiler.set_stance("force_eager"):
                return self.loss_fn(self.model, *args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)

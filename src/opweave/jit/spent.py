"""A result whose graph a backward pass has freed, as `loss` is after `loss.backward()`."""

from typing import Any

import torch

with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def as_spent(tensor: torch.Tensor) -> torch.Tensor:
    """As in eager, it requires a gradient, and a backward pass from it raises."""
    return _Spent.apply(_ANCHOR, [tensor])  # type: ignore[no-any-return]


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]  # Autograd would make a view of an operand, which nobody could then change in place.

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The compiled function has freed it, "
            "or has updated weights that it needs."
        )

"""The promise about float32 gradients, tensor by tensor."""

import torch

TOLERANCE = 0.005
_FLOOR = 0.01  # Of the largest gradient: one that is zero in theory, as before a batch norm, is all rounding.


def differing_gradients(model: torch.nn.Module, reference: torch.nn.Module) -> list[str]:
    """The names of the parameters whose gradient is not the reference's, within the tolerance of its norm."""
    ours, theirs = (
        {name: parameter.grad for name, parameter in twin.named_parameters() if parameter.grad is not None}
        for twin in (model, reference)
    )
    if ours.keys() != theirs.keys():
        return sorted(ours.keys() ^ theirs.keys())
    floor = _FLOOR * max(gradient.norm() for gradient in theirs.values())
    return [
        name
        for name, expected in theirs.items()
        if not (ours[name] - expected).norm() <= TOLERANCE * max(expected.norm(), floor)
    ]

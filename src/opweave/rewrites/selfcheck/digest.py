"""Stands in for a large result in a comparison, so that two such results are never in memory together.

Each run of 61 elements leaves its first element and a weighted mean. So every element counts, but an error in a single
one must be about 60 times as large to show. The runs follow the logical order, whatever the layout.
"""

from collections.abc import Iterator

import torch

LARGEST_WHOLE = 1 << 20  # In elements.
_RUN = 61  # A prime, so that the first elements come from every column.


def digest_of(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= LARGEST_WHOLE:
        return tensor
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return torch.cat([part for piece in _pieces_of(tensor) for part in _digested(piece.reshape(-1))])


def _pieces_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.numel() <= LARGEST_WHOLE:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces_of(tensor[0])
    else:
        for rows in tensor.split(max(LARGEST_WHOLE // tensor[0].numel(), 1)):
            yield from _pieces_of(rows)


def _digested(flat: torch.Tensor) -> list[torch.Tensor]:
    """Unequal weights tell the elements of a run apart. They are positive, so that infinities do not cancel to NaN."""
    weights = torch.arange(_RUN, 2 * _RUN, device="cpu")
    if flat.is_floating_point():
        flat = flat.float() if flat.itemsize < 4 else flat
        weights = weights.to(flat.dtype) / weights.sum()
    else:
        flat = flat.long()
    in_runs = len(flat) - len(flat) % _RUN
    runs = flat[:in_runs].reshape(-1, _RUN)
    return [runs[:, 0].clone(), runs @ weights, flat[in_runs:].clone()]

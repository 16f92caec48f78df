"""A stretch of a tensor's memory, cut into the boxes that the checkpoint's format can describe."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Portion:
    """This rank's elements of a tensor that several write."""

    flat: torch.Tensor
    start: int
    shape: torch.Size
    strides: tuple[int, ...]  # Of the whole, which is dense. `start` counts in its memory's order.

    def boxes(self) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        """The format takes only boxes: each with its first corner. These are the fewest that cover a stretch."""
        dims = sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)
        dims = [dim for dim in dims if self.shape[dim] > 1]
        position, stop = self.start, self.start + len(self.flat)
        while position < stop:
            corner, sizes = [0] * len(self.shape), list(self.shape)
            for dim in dims:
                stride = self.strides[dim]
                corner[dim], sizes[dim] = position // stride % self.shape[dim], 1
                if position % stride == 0 and position + stride <= stop:
                    sizes[dim] = min(self.shape[dim] - corner[dim], (stop - position) // stride)
                    break
            box = self.flat.as_strided(sizes, self.strides, self.flat.storage_offset() + position - self.start)
            yield torch.Size(corner), box
            position += box.numel()

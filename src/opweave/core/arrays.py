"""Flat arrays, which is how large graphs reach the hot loops."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Edges(NamedTuple):
    """Sorted by target: the edges into operator v are first[v] to first[v + 1]."""

    first: Ints
    source: Ints
    target: Ints
    size_bytes: Floats
    tensor: Ints  # Edges that carry the same tensor share a number.

    def reversed(self) -> "Edges":
        """The edges out of each operator, with `source` and `target` exchanged."""
        first, order = grouped(self.source, len(self.first) - 1)
        return Edges(first, self.target[order], self.source[order], self.size_bytes[order], self.tensor[order])


def grouped(keys: Ints, count: int) -> tuple[Ints, Ints]:
    """(first, order), such that order[first[k]:first[k + 1]] are the positions of key k."""
    first = np.zeros(count + 1, np.int64)
    np.cumsum(np.bincount(keys, minlength=count), out=first[1:])
    return first, np.argsort(keys, kind="stable")

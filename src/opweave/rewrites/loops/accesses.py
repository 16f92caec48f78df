"""How a loop walks through a tensor.

An access is a Ref whose dimensions are in the loop's order, outermost first, and as few as its strides allow. So two
views that give the same elements in the same order have the same access, whatever their shapes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opweave.ir.program import Ref
from opweave.ir.sizes import Size


class Domain(NamedTuple):
    """The places that an operator visits."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]  # Of the dimensions, outermost first.

    @classmethod
    def of(cls, ref: Ref, innermost: Sequence[int] = ()) -> "Domain":
        """In the order of its memory, apart from the `innermost` dimensions. Broadcast ones come first."""

        def outwardness(dim: int) -> tuple[bool, float]:
            return dim not in innermost, value_now(ref.strides[dim]) or math.inf

        return cls(ref.sizes, tuple(sorted(range(len(ref.sizes)), key=outwardness, reverse=True)))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    def access(self, ref: Ref, dims: Sequence[int] | None = None) -> Ref:
        """`dims` are ours that the tensor has; by default the last ones, as in broadcasting."""
        dims = range(len(self.sizes) - len(ref.sizes), len(self.sizes)) if dims is None else dims
        strides = {dim: stride for dim, size, stride in zip(dims, ref.sizes, ref.strides, strict=True) if size != 1}
        return _coalesced(ref, [(self.sizes[dim], strides.get(dim, 0)) for dim in self.order])


def value_now(size: Any) -> int:
    """For choices that change no result. It sets no condition on the lengths."""
    return size.value if type(size) is Size else int(size)


def _coalesced(ref: Ref, dims: Iterable[tuple[int, int]]) -> Ref:
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in dims:
        if size == 1:
            continue
        if strides and strides[-1] == size * stride:
            sizes[-1], strides[-1] = sizes[-1] * size, stride
        else:
            sizes.append(size)
            strides.append(stride)
    return ref._replace(sizes=tuple(sizes), strides=tuple(strides))


def repeated(access: Ref, times: int) -> Ref:
    """Each element now stands for a row of that many."""
    return access if times == 1 else _coalesced(access, [*zip(access.sizes, access.strides, strict=True), (times, 0)])


def exact_ratio(whole: int, part: int) -> int | None:
    """None unless it is a whole number for any lengths."""
    quotient, rest = divmod(whole, part)
    return quotient if type(rest) is int and rest == 0 else None


def borders_of(access: Ref) -> set[int]:
    """After how many elements each of its dimensions ends."""
    return {math.prod(access.sizes[dim:]) for dim in range(len(access.sizes))}


def nest_of(borders: set[int], row_size: int | None) -> list[int] | None:
    """The sizes of nested loops that end at every border, outermost first; or None if there are none."""
    ascending = sorted(borders - {row_size}, key=value_now)
    ascending = [row_size, *ascending] if row_size else [border for border in ascending if border != 1]
    sizes = [exact_ratio(outer, inner) for inner, outer in zip([1, *ascending], ascending, strict=False)]
    known = [size for size in reversed(sizes) if size is not None]
    return [1] * (2 - len(known)) + known if len(known) == len(sizes) else None


def strides_in(nest: Sequence[int], access: Ref) -> list[int]:
    """The nest must end at each of its borders."""
    dims, strides, covered = list(zip(access.sizes, access.strides, strict=True)), [], 1
    for size in reversed(nest):
        if size == 1:
            strides.append(0)
            continue
        own_size, own_stride = dims[-1]
        strides.append(own_stride * covered)
        covered *= size
        if covered == own_size:
            dims, covered = dims[:-1], 1
    return strides[::-1]


def same_or_apart(a: Ref, b: Ref) -> bool:
    """Chunks of one tensor are apart if an inner block fits between them, and both within each outer step."""
    if a.buffer != b.buffer or a == b:
        return True
    if (a.dtype, a.sizes, a.strides) != (b.dtype, b.sizes, b.strides):
        return False
    distance, extent = abs(a.offset - b.offset), 1
    reach = distance + 1  # Of both together, over the dimensions so far.
    for stride, size in sorted((stride, size) for stride, size in zip(a.strides, a.sizes, strict=True) if size > 1):
        if stride < reach:
            extent += (size - 1) * stride
            if reach != distance + extent - (size - 1) * stride:
                return False
        reach += (size - 1) * stride
    return extent <= distance

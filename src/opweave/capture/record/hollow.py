"""Records a step without the memory that it needs.

Each operator runs for real, so sizes, strides and whole numbers are the true ones. But a large result is at once
replaced by a hollow tensor: one of many over the same untouched pages, which read as zeros and take no memory.
"""

import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opweave.capture.record.recorder import Recorder
from opweave.capture.schemas import schema_of
from opweave.ir.program import Ref

VALUE_ERRORS = RuntimeError, IndexError, ValueError, AssertionError  # What made-up values can make an operator raise.
_LEAST_HOLLOW_BYTES = 2**15
_LEAST_MAPPED_BYTES, _ALWAYS_DRAWN_BYTES = 2**20, 2**24
_DRAWN_RANGE = 0.05  # About that of trained weights.


class HollowMemory:
    def __init__(self) -> None:
        self._maps: dict[torch.dtype, list[mmap.mmap]] = {}  # The largest comes last.

    def tensor(self, dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        """It has a storage of its own, so PyTorch does not see that it overlaps the others."""
        size_bytes = Ref(0, dtype, 0, tuple(sizes), tuple(strides)).extent_bytes
        if not size_bytes:
            return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
        maps = self._maps.setdefault(dtype, [])
        if not maps or len(maps[-1]) < size_bytes:
            maps.append(mmap.mmap(-1, max(size_bytes, _LEAST_MAPPED_BYTES), flags=mmap.MAP_PRIVATE))
        return torch.frombuffer(maps[-1], dtype=dtype, count=size_bytes // dtype.itemsize).as_strided(sizes, strides)

    def clear(self) -> None:
        """Whatever was written becomes zeros again, and its pages are given back."""
        for maps in self._maps.values():
            for pages in maps:
                pages.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def with_drawn_values(self) -> Iterator[None]:
        """Of a huge tensor, such as an embedding, only the first quarter is drawn, since drawn pages take memory."""
        generator = torch.Generator().manual_seed(0)
        try:
            for dtype, maps in self._maps.items():
                for pages in maps:
                    drawn = torch.frombuffer(pages, dtype=dtype)[
                        : max(_ALWAYS_DRAWN_BYTES, len(pages) // 4) // dtype.itemsize
                    ]
                    drawn.uniform_(-_DRAWN_RANGE, _DRAWN_RANGE, generator=generator)
            yield
        finally:
            self.clear()


class HollowRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self._memory = HollowMemory()

    def _perform(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            result = op(*args, **kwargs)
        except VALUE_ERRORS:
            result = _zeros_for(op, args, kwargs)
        if schema_of(op).written:
            self._memory.clear()
        owners = Counter(map(_storage_of, tree_leaves((args, kwargs, result))))

        def hollow(tensor: torch.Tensor) -> torch.Tensor:
            is_large = self._is_ordinary(tensor) and tensor.is_floating_point() and tensor.nbytes >= _LEAST_HOLLOW_BYTES
            is_own = (
                is_large and owners[_storage_of(tensor)] == 1 and tensor.untyped_storage().nbytes() == tensor.nbytes
            )
            return self._memory.tensor(tensor.dtype, tensor.shape, tensor.stride()) if is_own else tensor

        return tree_map_only(torch.Tensor, hollow, result)


def _storage_of(value: Any) -> int | None:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.untyped_storage()._cdata if is_dense else None


def _zeros_for(op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """What the operator would return, by its shape function. That raises if the shapes are at fault."""
    if not op._schema.returns:
        return None
    given: dict[torch.Tensor, torch.Tensor] = {}

    def laid_out_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def as_meta(tensor: torch.Tensor) -> torch.Tensor:
        given[meta := laid_out_like(tensor, "meta")] = tensor
        return meta

    def as_real(meta: torch.Tensor) -> torch.Tensor:
        return given[meta] if meta in given else laid_out_like(meta, "cpu").zero_()

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
    return tree_map_only(torch.Tensor, as_real, op(*meta_args, **meta_kwargs))

"""Splits a call's arguments into micro-batches, and joins their results."""

import copy
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opweave.capture.loss import loss_of
from opweave.core.errors import OpweaveError
from opweave.distributed.strategies import Microbatch, Pipeline
from opweave.runtime.batches import tensors_in
from opweave.runtime.comm.roll_call import checksum_of
from opweave.runtime.results import detached

_SAMPLED_ELEMENTS = 1024
Path = tuple[Any, ...]  # The keys that lead to a value among the arguments.


class BatchSplitter:
    """Tensors, arrays and lists that have a row or an item for each sample are split. All else goes to each part whole.

    A list can have the batch's length by chance, so one that has ever had another length is known to be a constant.
    """

    def __init__(self, strategy: Pipeline) -> None:
        self._count, self._split_fn = strategy.microbatches, strategy.split_fn
        self.has_split_fn = strategy.split_fn is not None
        self._is_by_sample: dict[Path, bool] = {}

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Microbatch]:
        """The weights sum to 1."""
        if self._split_fn is None:
            parts = self._split_by_size(args, kwargs)
        else:
            parts = [_checked(part) for part in self._split_fn(self._count, *args, **kwargs)]
        total = sum(weight for _, _, weight in parts)
        if not total > 0:
            raise OpweaveError("The batch is empty: there is no micro-batch with a positive weight.")
        # A micro-batch without weight, such as one of padding alone, often has a loss of 0 / 0.
        return [(own_args, own_kwargs, weight / total) for own_args, own_kwargs, weight in parts if weight]

    def _split_by_size(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Microbatch]:
        """As `tensor_split` does. A batch smaller than the count gives one micro-batch for each sample."""
        tensors = [tensor for tensor in tensors_in([args, kwargs]) if tensor.dim()]
        if len(sizes := set(map(len, tensors))) != 1:
            found = f"disagree on it: {sorted(sizes)}" if sizes else "have no such tensor"
            raise OpweaveError(f"Pipeline splits tensors on dimension 0, but the arguments {found}. Pass a split_fn.")
        size, count, start = sizes.pop(), self._count, 0
        parts: list[Microbatch] = []
        for number in range(min(count, size)):
            length = size // count + (number < size % count)
            rows, start = _Rows(slice(start, start + length), size, len(tensors)), start + length
            own_args = tuple(self._rows_of(item, (position,), rows) for position, item in enumerate(args))
            parts.append((own_args, self._rows_of(dict(kwargs), (), rows), float(length)))
        return parts

    def _rows_of(self, value: Any, path: Path, rows: "_Rows") -> Any:
        if isinstance(value, torch.Tensor):
            return value[rows.wanted] if value.dim() else value
        if isinstance(value, Mapping):
            return _with_items(value, {key: self._rows_of(item, (*path, key), rows) for key, item in value.items()})
        if self._has_an_item_for_each_sample(value, path, rows):
            if not _is_clearly_of_samples(value):
                raise _unclear(value, path)
            return value[rows.wanted]
        if isinstance(value, tuple | list):
            return _with_items(value, [self._rows_of(item, (*path, at), rows) for at, item in enumerate(value)])
        attributes = {} if isinstance(value, torch.nn.Module) else getattr(value, "__dict__", {})
        for name, item in attributes.items():
            if tensors_in(item) or self._has_an_item_for_each_sample(item, (*path, name), rows):
                raise OpweaveError(
                    f"Pipeline cannot split the samples inside a {type(value).__name__}. Pass a split_fn."
                )
        return value

    def _has_an_item_for_each_sample(self, value: Any, path: Path, rows: "_Rows") -> bool:
        is_array = hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0
        is_sequence = (
            isinstance(value, Sequence) and not isinstance(value, str | bytes) and not hasattr(value, "_fields")
        )
        if not (is_array or is_sequence) or (rows.wanted == slice(0, rows.size) and len(value) == rows.size):
            return False
        holds_the_batch = sum(tensor.dim() > 0 for tensor in tensors_in(value)) == rows.tensors
        fits = len(value) == rows.size and not holds_the_batch
        if self._is_by_sample.setdefault(path, fits) and not fits:
            raise OpweaveError(
                f"Pipeline has split {_named(path)} as having an item for each sample, but it has {len(value)} "
                f"for {rows.size} samples. Pass a split_fn."
            )
        return self._is_by_sample[path]


class _Rows(NamedTuple):
    wanted: slice
    size: int  # Of the batch.
    tensors: int  # How many of the batch's tensors have rows.


def _is_clearly_of_samples(value: Any) -> bool:
    """Other tuples are often settings, and a list of tensors may be the batch's fields."""
    if isinstance(value, tuple):
        return all(isinstance(item, str) for item in value)  # As a DataLoader collates them.
    return isinstance(value, list | range | np.ndarray) and not any(tensor.dim() for tensor in tensors_in(value))


def _named(path: Path) -> str:
    return f"the argument {path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def _unclear(value: Any, path: Path) -> OpweaveError:
    return OpweaveError(
        f"Pipeline cannot tell whether {_named(path)}, a {type(value).__name__} as long as the batch, has an item "
        "for each sample. Pass a split_fn."
    )


def _with_items(model: Any, items: Any) -> Any:
    """A container of the same type as `model`."""
    if isinstance(model, MutableMapping):
        result = copy.copy(model)
        for key, item in items.items():
            result[key] = item
        return result
    if isinstance(model, Mapping):
        return items
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)


def _checked(part: Any) -> Microbatch:
    try:
        args, kwargs, weight = part
        if isinstance(args, tuple | list) and isinstance(kwargs, Mapping) and 0 <= float(weight) < math.inf:
            return args, kwargs, float(weight)
    except (TypeError, ValueError):
        pass
    raise OpweaveError("split_fn must yield (args, kwargs, weight): a tuple, a dict and a number that is not negative.")


def joined(results: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted loss in its usual place, and a list by micro-batch for every other output."""
    results = [detached(result) for result in results]
    loss, first = sum(loss_of(result) * weight for result, weight in zip(results, weights, strict=True)), results[0]
    if isinstance(first, Mapping):
        return _with_items(first, {key: [result[key] for result in results] for key in first} | {"loss": loss})
    if isinstance(first, tuple | list):
        return _with_items(first, [loss, *map(list, list(zip(*results, strict=True))[1:])])
    return loss


def outline(value: Any, in_full: bool) -> Any:
    """What must be equal on ranks that pass the same batch."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            return value.dtype
        flat = value.detach().reshape(-1)
        if not in_full and len(flat) > _SAMPLED_ELEMENTS:
            flat = flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]  # An odd stride meets more than one column.
        return value.shape, value.dtype, checksum_of(flat)
    if isinstance(value, Mapping | tuple | list):
        return [outline(item, in_full) for item in (value.values() if isinstance(value, Mapping) else value)]
    return value if isinstance(value, int | float | str) else None

"""Splits a call's arguments into micro-batches, and joins their results."""

import copy
import math
import zlib
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch

from opweave.capture.loss import loss_of
from opweave.core.errors import OpweaveError
from opweave.distributed.strategies import Microbatch, Pipeline
from opweave.runtime.batches import tensors_in
from opweave.runtime.results import detached


def split(strategy: Pipeline, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Microbatch]:
    """The weights sum to 1."""
    if strategy.split_fn is None:
        parts = _split_by_size(strategy.microbatches, args, kwargs)
    else:
        parts = [_checked(part) for part in strategy.split_fn(strategy.microbatches, *args, **kwargs)]
    total = sum(weight for _, _, weight in parts)
    if not total > 0:
        raise OpweaveError("The batch is empty: there is no micro-batch with a positive weight.")
    # A micro-batch without weight, such as one of padding alone, often has a loss of 0 / 0.
    return [(own_args, own_kwargs, weight / total) for own_args, own_kwargs, weight in parts if weight]


def _split_by_size(count: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Microbatch]:
    """As `tensor_split` does. A batch smaller than the count gives one micro-batch for each sample."""
    sizes = {len(tensor) for tensor in tensors_in([args, kwargs]) if tensor.dim()}
    if len(sizes) != 1:
        found = f"disagree on it: {sorted(sizes)}" if sizes else "have no such tensor"
        raise OpweaveError(f"Pipeline splits tensors on dimension 0, but the arguments {found}. Pass a split_fn.")
    size, start, parts = sizes.pop(), 0, []
    for number in range(min(count, size)):
        length = size // count + (number < size % count)
        rows, start = slice(start, start + length), start + length
        parts.append((_rows_of(tuple(args), rows), _rows_of(dict(kwargs), rows), float(length)))
    return parts


def _rows_of(value: Any, rows: slice) -> Any:
    if isinstance(value, torch.Tensor):
        return value[rows] if value.dim() else value
    if isinstance(value, Mapping):
        return _with_items(value, {key: _rows_of(item, rows) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return _with_items(value, [_rows_of(item, rows) for item in value])
    if tensors_in(getattr(value, "__dict__", None)) and not isinstance(value, torch.nn.Module):
        raise OpweaveError(f"Pipeline cannot split the tensors inside a {type(value).__name__}. Pass a split_fn.")
    return value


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


def outline(value: Any, with_contents: bool) -> Any:
    """What must be equal on ranks that pass the same batch."""
    if isinstance(value, torch.Tensor):
        if not with_contents or value.layout is not torch.strided:
            return value.shape, value.dtype
        flat = value.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        return value.shape, value.dtype, zlib.crc32(flat.view(torch.uint8).numpy().data)
    if isinstance(value, Mapping | tuple | list):
        return [outline(item, with_contents) for item in (value.values() if isinstance(value, Mapping) else value)]
    return value if isinstance(value, int | float | str) else None

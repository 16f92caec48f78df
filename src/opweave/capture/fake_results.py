"""Remembers the layouts that each operator gives for fake tensors, so that a model's later layers cost little.

torch has such a cache too, but it builds each result anew, and with symbolic sizes that means hundreds of calls into
SymPy. Here a result is a shallow copy of an earlier one, with a storage of its own. Whatever the first call assumed
about the sizes is already among the guards of the same `FakeTensorMode`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

_RESULTS, _LAYOUT = "_opweave_results", "_opweave_layout"  # Attributes of a mode, and of a fake tensor.
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NEVER_ALIKE = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _UnusualError(Exception):
    pass


class _Result(NamedTuple):
    model: FakeTensor | None  # None if it is the first operand itself.
    is_view: bool  # Of the first operand.


def expression_of(number: Any) -> Any:
    return number if type(number) is int else number.node._expr


def layout_of(tensor: FakeTensor) -> Hashable | None:
    """None unless it is a plain dense tensor."""
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg() or tensor.is_nested:
        return None
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tensor.fake_device, *map(expression_of, numbers)


def noted_layout(tensor: torch.Tensor) -> Hashable | None:
    """`layout_of`, if that has been worked out already."""
    return vars(tensor).get(_LAYOUT)


def dispatch(original: Callable[..., Any], mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """It takes the place of `FakeTensorMode.dispatch`."""
    if op.namespace != "aten" or torch.is_inference_mode_enabled() or not hasattr(torch.ops.opweave, "laid_out_like"):
        return original(mode, op, types, args, kwargs)
    try:
        if not (args and type(args[0]) is FakeTensor and _NEVER_ALIKE.isdisjoint(op.tags)):
            raise _UnusualError
        names = tuple(kwargs or ())
        key = op, torch.get_default_dtype(), names, _key_of([*args, *(kwargs[name] for name in names)], mode)
    except _UnusualError:
        key = None
    if key is None or (op._schema.is_mutable and "out" in op._overloadname):
        return _forgetting_layouts(original(mode, op, types, args, kwargs))
    known = vars(mode).setdefault(_RESULTS, {})
    if remembered := known.get(key):
        container, results = remembered
        made = [_made_like(result, args[0], mode) for result in results]
        return container(made) if container else made[0]
    result = original(mode, op, types, args, kwargs)
    if key not in known:
        known[key] = _remembered(result, args, mode)
    return result


def _forgetting_layouts(result: Any) -> Any:
    """An operator that resizes or transposes a tensor in place returns it."""
    for item in result if isinstance(result, tuple | list) else [result]:
        if type(item) is FakeTensor:
            vars(item).pop(_LAYOUT, None)
    return result


def _key_of(value: Any, mode: Any) -> Any:
    kind = type(value)
    if kind is FakeTensor:
        if value.fake_mode is not mode or value.constant is not None:
            raise _UnusualError
        return vars(value).get(_LAYOUT) or _note_layout(value)
    if kind in _PLAIN:
        return kind, value
    if kind is torch.SymInt:
        return kind, expression_of(value)
    if isinstance(value, list | tuple):
        return tuple([_key_of(item, mode) for item in value])
    raise _UnusualError


def _note_layout(tensor: FakeTensor) -> Hashable:
    if (layout := layout_of(tensor)) is None:
        raise _UnusualError
    vars(tensor)[_LAYOUT] = layout
    return layout


def _remembered(result: Any, args: Sequence[Any], mode: Any) -> tuple[Any, list[_Result | None]] | None:
    """None if another call's results cannot be told from these."""
    container = type(result) if type(result) in (tuple, list) else None
    items = list(result) if container else [result]
    tensors = [item for item in items if item is not None]
    try:
        if not tensors or not all(type(item) is FakeTensor for item in tensors):
            raise _UnusualError
        _key_of(tensors, mode)
    except _UnusualError:
        return None
    first, *others = (_storage_of(item) for item in torch.utils._pytree.tree_leaves(args) if type(item) is FakeTensor)
    fresh = [storage for storage in map(_storage_of, tensors) if storage != first]
    has_new_symbols = mode.shape_env is not None and mode.shape_env.pending_fresh_unbacked_symbols
    if has_new_symbols or len(set(fresh)) < len(fresh) or not set(others).isdisjoint(fresh):
        return None

    def noted(item: Any) -> _Result:
        is_view = _storage_of(item) == first
        return _Result(None if item is args[0] else _shallow_copy(item, None, mode), is_view)

    return container, [None if item is None else noted(item) for item in items]


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _made_like(result: _Result | None, first: FakeTensor, mode: Any) -> FakeTensor | None:
    if result is None:
        return None
    return first if result.model is None else _shallow_copy(result.model, first if result.is_view else None, mode)


def _shallow_copy(model: FakeTensor, base: FakeTensor | None, mode: Any) -> FakeTensor:
    """It shares the storage of `base`, or has a new one."""
    with in_kernel_invocation_manager(mode):
        copy = FakeTensor(mode, torch.ops.opweave.laid_out_like.default(model, base), model.fake_device)
    vars(copy)[_LAYOUT] = vars(model)[_LAYOUT]
    return copy

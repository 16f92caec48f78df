"""The classes that parameters have between calls, while their values are behind or on another rank."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves, tree_map

from opweave.core.errors import OpweaveError

_DESCRIBING = frozenset(
    "shape size dim ndim numel nelement stride dtype device layout itemsize nbytes element_size __len__ requires_grad "  # noqa: SIM905
    "requires_grad_ is_leaf is_cpu is_cuda is_meta is_sparse is_contiguous is_floating_point is_complex".split()
)
_COMPARING = frozenset({"equal", "allclose", "isclose", "eq", "ne", "__eq__", "__ne__"})
_ABSENT = (
    "This weight is on another rank, and reads as NaN here. Call synchronize() on every rank before copying or "
    "averaging the model's weights, as AveragedModel does."
)


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def stale_parameter_class(on_use: Callable[[], None], with_gradient: bool) -> type[Parameter]:
    """`on_use` brings the values up to date, and gives the parameters their own class back."""
    harmless = _DESCRIBING if with_gradient else _DESCRIBING | {"grad"}

    class StaleParameter(Parameter):
        def __new__(cls, *args: Any, **kwargs: Any) -> Parameter:  # type: ignore[misc]
            return Parameter(*args, **kwargs)  # A copy is not stale.

        @classmethod
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _name_of(func) in harmless:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            on_use()
            return func(*args, **(kwargs or {}))

    return StaleParameter


class AbsentValues(torch.Tensor):
    """Its NaNs can be looked at, but cannot get into another tensor or a file."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        present = [leaf for leaf in tree_leaves((args, kwargs)) if _is_present(leaf)]
        takes_only_its_form = name.endswith("_like") or name.startswith("new_")
        takes_only_its_form |= bool(present) and present[0] is args[0] and (name == "to" or name.endswith("_as"))
        is_overwritten = func.__name__ == "__set__" and not _is_present(args[0])
        is_harmless = takes_only_its_form or is_overwritten or name in _COMPARING or name == "grad"
        if present and not is_harmless:
            raise OpweaveError(_ABSENT)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result if is_harmless or name in _DESCRIBING else tree_map(_marked_absent, result)

    def __deepcopy__(self, _: Any) -> NoReturn:
        raise OpweaveError(_ABSENT)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise OpweaveError(_ABSENT)


class AbsentParameter(AbsentValues, Parameter):
    pass


def _is_present(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, AbsentValues)


def _marked_absent(value: Any) -> Any:
    """A single number, such as a norm for a log, is let go."""
    return (
        value.as_subclass(AbsentValues) if _is_present(value) and value.is_floating_point() and value.dim() else value
    )

"""Small stand-ins for tensors and for the values that hold them, so that two runs can be compared in little memory."""

import cmath
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opweave.capture.record.recorder import is_ordinary

_SAMPLE, _LAST_ITEMS, _DEEPEST = 512, 8, 4
_PIECE_ELEMENTS, _ROW = 1 << 16, 256
_LEAST_SAFE_NORM = 1e-10  # Below it, squares may have underflowed.
ANYTHING = object()  # It matches every value.


class Sketch(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    sample: torch.Tensor  # Evenly spaced elements.
    norm: float  # Of the finite elements.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Sketch":
        values = tensor.detach()
        values = (values.coalesce().values() if values.is_sparse else values).reshape(-1)
        wide = torch.complex128 if values.is_complex() else torch.float64
        sample = values[:: max(len(values) // _SAMPLE, 1) | 1].to(
            "cpu", wide, copy=True
        )  # An odd step meets every column.
        quick, rest = _quick_norm(values)
        norms = [quick, *(_finite_norm(piece.to(wide)) for piece in rest.split(_PIECE_ELEMENTS))]
        return cls(tensor.dtype, tuple(tensor.shape), sample, math.hypot(*norms))

    def distance_to(self, other: "Sketch") -> float:
        """An estimate of the norm of the difference. It is infinite if they differ in kind."""
        if (self.dtype, self.shape, len(self.sample)) != (other.dtype, other.shape, len(other.sample)):
            return math.inf
        if bool(self.sample.isfinite().all()) != bool(other.sample.isfinite().all()):
            return math.inf
        sampled = _finite_norm(self.sample - other.sample) * math.sqrt(math.prod(self.shape) / max(len(self.sample), 1))
        return max(sampled, abs(self.norm - other.norm))


def _quick_norm(values: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Of as many elements as can be taken without a copy; and the others. Short rows keep float32 accurate."""
    count = len(values) // _ROW * _ROW
    if values.dtype is not torch.float32 or count < _PIECE_ELEMENTS:
        return 0.0, values
    norm = float(torch.linalg.vector_norm(torch.linalg.vector_norm(values[:count].view(-1, _ROW), dim=1).double()))
    return (norm, values[count:]) if _LEAST_SAFE_NORM < norm < math.inf else (0.0, values)


def _finite_norm(values: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(values.nan_to_num(0.0, 0.0, 0.0)))


def is_sketchable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and (tensor.is_cpu or tensor.is_cuda)
    return is_plain and is_ordinary(tensor, tensor.device)


class Outline(NamedTuple):
    """Of a container, or of an object that is known only by its type."""

    kind: type
    length: int
    parts: dict[Any, Any]


@dataclass
class Undone:
    """What a dry call has left out."""

    outdated: set[int] = field(default_factory=set)  # The storages of tensors whose new values it does not have.
    appended: Mapping[int, list[Any]] = field(default_factory=dict)  # By the id of a list or deque.


def outline_of(value: Any, undone: Undone = Undone(), depth: int = 0) -> Any:  # noqa: B008
    if isinstance(value, torch.Tensor):
        is_known = is_sketchable(value) and value.untyped_storage().data_ptr() not in undone.outdated
        return Sketch.of(value) if is_known else ANYTHING
    if id(value) in undone.appended:
        items = [*value, *undone.appended[id(value)]]
        value = deque(items, value.maxlen) if isinstance(value, deque) else items
    if isinstance(value, int | float | complex | str | None):
        return value
    parts: dict[Any, Any] = {}
    if isinstance(value, Mapping) and isinstance(value, dict):
        parts = {key: item for key, item in dict.items(value) if isinstance(key, int | str)}
    elif isinstance(value, list | tuple | deque):
        parts = dict(list(enumerate(value))[-_LAST_ITEMS:])
    length = len(value) if isinstance(value, dict | list | tuple | deque | set) else 0
    if depth == _DEEPEST:
        parts = {}
    return Outline(type(value), length, {key: outline_of(item, undone, depth + 1) for key, item in parts.items()})


def difference_between(captured: Any, eager: Any, tolerance: float, name: str) -> str | None:
    """Of two outlines: the name of a part that differs by more than rounding."""
    if captured is ANYTHING or eager is ANYTHING:
        return None
    if type(captured) is not type(eager):
        return f"the type of {name}"
    if isinstance(captured, Outline):
        if captured[:2] != eager[:2] or captured.parts.keys() != eager.parts.keys():
            return f"the type or length of {name}"
        pairs = ((part, eager.parts[key], f"{name}[{key!r}]") for key, part in captured.parts.items())
        return next(filter(None, (difference_between(*pair[:2], tolerance, pair[2]) for pair in pairs)), None)
    return None if _are_close(captured, eager, tolerance) else name


def _are_close(captured: Any, eager: Any, tolerance: float) -> bool:
    """Near zero, a sum that cancels has no relative accuracy."""
    if isinstance(captured, Sketch):
        return bool(captured.distance_to(eager) <= tolerance * (eager.norm + tolerance))
    if isinstance(captured, float | complex):
        are_both_nan = cmath.isnan(captured) and cmath.isnan(eager)
        return are_both_nan or cmath.isclose(captured, eager, rel_tol=tolerance, abs_tol=tolerance**2)
    if isinstance(captured, str) and any(map(str.isdigit, eager)):  # It may show a rounded number.
        return True
    return bool(captured == eager)

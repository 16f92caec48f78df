"""What is known of a tensor, and how TensorFlow's messages say it."""

import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

Shape = tuple[int, ...]

MAX_VALUES = 64  # Longer integer vectors are data rather than shapes or axes.
MAX_ELEMENTS = 2**60

# Numbers of the DataType enum. A reference to a type is that type plus 100.
FLOAT = 1
INT32 = 3
INT64 = 9
BOOL = 10
RESOURCE = 20
VARIANT = 21
FLOAT_TYPES = frozenset({1, 2, 8, 14, 18, 19, 24, 25})
_TYPES_BY_BYTES = {
    1: (4, 6, 10, 11, 12, 24, 25, 26, 27, 28, 29, 30),
    2: (5, 14, 15, 16, 17, 19),
    8: (2, 8, 9, 23),
    16: (18,),
}
_BYTES_BY_TYPE = {dtype: size for size, dtypes in _TYPES_BY_BYTES.items() for dtype in dtypes}


class TfTensor(NamedTuple):
    """A handle (of a variable, stack or tensor list) has the shape and type of what it holds."""

    shape: Shape | None = None
    dtype: int = FLOAT
    values: tuple[int, ...] | None = None  # Flattened. Known only of small integer tensors.

    @property
    def elements(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * _BYTES_BY_TYPE.get(self.dtype, 4)

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise ValueError("the shape is unknown")
        return self.shape

    @property
    def ints(self) -> tuple[int, ...]:
        if self.values is None:
            raise ValueError("the values are unknown")
        return self.values


def vector(values: Iterable[int]) -> TfTensor:
    known = tuple(values)
    return TfTensor((len(known),), INT32, known)


def is_plausible(shape: Shape) -> bool:
    return len(shape) <= MAX_VALUES and math.prod(max(abs(size), 1) for size in shape) <= MAX_ELEMENTS


def shape_from(message: Any) -> Shape | None:
    """Of a TensorShapeProto. An unknown size is negative."""
    shape = tuple(dim.size for dim in message.dim)
    return shape if is_plausible(shape) and not message.unknown_rank else None


def constant_from(message: Any) -> TfTensor:
    """Of a TensorProto."""
    tensor = TfTensor(shape_from(message.tensor_shape), message.dtype)
    if tensor.dtype not in (INT32, INT64) or tensor.shape is None or not 0 <= tensor.elements <= MAX_VALUES:
        return tensor
    count, content = tensor.elements, message.tensor_content
    if content:
        code = "i" if tensor.dtype == INT32 else "q"
        fits = len(content) == tensor.size_bytes
        return tensor._replace(values=struct.unpack(f"<{count}{code}", content)) if fits else tensor
    listed = list(message.int_val or message.int64_val) or [0]
    return tensor._replace(values=tuple((listed + listed[-1:] * count)[:count]))  # The last value repeats.

"""The few `args` of an event that matter. A value of an unexpected type counts as absent."""

from typing import Any

import msgspec

_LARGEST_TENSOR = 2**60
# Operators name their types as C++ does and collectives as ScalarType does; the first match counts.
_ELEMENT_BYTES = (
    (("complex<double>", "complexdouble"), 16),
    (("complex<float>", "complexfloat", "double", "long"), 8),
    (("half", "float16", "short"), 2),
    (("float8", "char", "byte", "bool", "int8"), 1),
)
_SIZED_BY_SHAPE = ("torch::autograd::AccumulateGrad", "gloo:", "nccl:", "mpi:")


class Arguments(msgspec.Struct, frozen=True, gc=False):
    correlation: int | None = None  # Joins a runtime call to its device work.
    sequence: int | None = None  # Joins a forward operator to its backward node.
    device: int | None = None
    stream: int | None = None
    awaited_stream: int | None = None
    awaited_record: int | None = None  # The correlation of the call that recorded the awaited event.
    collective: str = ""
    size_bytes: int = 0  # Of a gradient, a message or a copy.
    gpu_share: float = 0.0


NO_ARGUMENTS = Arguments()


class _Fields(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = None
    stream: Any = None
    wait_on_stream: Any = None
    wait_on_cuda_event_record_corr_id: Any = None
    dtype: Any = None
    copied: Any = msgspec.field(default=None, name="bytes")
    sequence: Any = msgspec.field(default=None, name="Sequence number")
    collective: Any = msgspec.field(default="", name="Collective name")
    elements: Any = msgspec.field(default=None, name="In msg nelems")
    blocks: Any = msgspec.field(default=None, name="blocks per SM")


class _Shapes(msgspec.Struct, gc=False):
    dims: Any = msgspec.field(default=None, name="Input Dims")
    early_dims: Any = msgspec.field(default=None, name="Input dims")
    types: Any = msgspec.field(default=None, name="Input type")


_decode_fields = msgspec.json.Decoder(_Fields).decode
_decode_shapes = msgspec.json.Decoder(_Shapes).decode


def integer(value: Any) -> int | None:
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    return value if type(value) is int and 0 <= value < 2**64 else None


def read_arguments(raw: msgspec.Raw, event_name: str) -> Arguments:
    try:
        fields = _decode_fields(raw)
        size_bytes = _first_input_bytes(_decode_shapes(raw)) if event_name.startswith(_SIZED_BY_SHAPE) else 0
    except (msgspec.DecodeError, UnicodeDecodeError):
        return NO_ARGUMENTS
    if elements := integer(fields.elements):
        size_bytes = elements * _element_bytes(fields.dtype)
    arguments = Arguments(
        integer(fields.correlation),
        integer(fields.sequence),
        integer(fields.device),
        integer(fields.stream),
        integer(fields.wait_on_stream),
        integer(fields.wait_on_cuda_event_record_corr_id),
        str(fields.collective),
        size_bytes or integer(fields.copied) or 0,
        float(min(max(fields.blocks, 0), 1)) if type(fields.blocks) in (int, float) else 0.0,
    )
    return NO_ARGUMENTS if arguments == NO_ARGUMENTS else arguments  # Shared, since most events have none.


def _first_input_bytes(shapes: _Shapes) -> int:
    dims = shapes.dims or shapes.early_dims
    if not (isinstance(dims, list) and dims and isinstance(dims[0], list)):
        return 0
    element_type = shapes.types[0] if isinstance(shapes.types, list) and shapes.types else None
    if not dims[0] and not element_type:  # An undefined tensor rather than a scalar.
        return 0
    size_bytes = _element_bytes(element_type)
    for length in dims[0]:
        size_bytes *= integer(length) or 0
        if size_bytes > _LARGEST_TENSOR:
            return 0
    return size_bytes


def _element_bytes(element_type: Any) -> int:
    name = str(element_type).lower()
    return next((size for words, size in _ELEMENT_BYTES if any(word in name for word in words)), 4)

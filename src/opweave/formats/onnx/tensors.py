"""What is known of an ONNX tensor: its type, its shape and, if it is small enough to be a shape, its value."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from opweave.core.errors import OpweaveError

MAX_VALUE_ELEMENTS = 1024
_MAX_ELEMENTS = 2**63
_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_BITS = {
    code: _PACKED_BITS.get(TensorProto.DataType.Name(code)) or 8 * helper.tensor_dtype_to_np_dtype(code).itemsize
    for code in helper.get_all_tensor_dtypes()
}

Array = NDArray[Any]


@dataclass(eq=False, slots=True)
class OnnxTensor:
    element_type: int
    shape: tuple[int, ...]
    value: Array | None = None
    is_guess: bool = False  # Its shape could not be worked out.
    is_constant: bool = False  # It does not depend on the model's inputs, nor on their shapes.
    weight_bytes: float = 0  # What it adds to the parameters of the first node that reads it.
    container: onnx.TypeProto | None = None  # The type of a sequence or an optional; the shape is an element's.

    def __post_init__(self) -> None:
        if self.elements >= _MAX_ELEMENTS or min(self.shape, default=0) < 0:
            raise OpweaveError(f"the ONNX model has a tensor of impossible shape {self.shape[:8]}: export it again.")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return -(-self.elements * _BITS.get(self.element_type, 32) // 8)

    def type_proto(self) -> onnx.TypeProto:
        return self.container or helper.make_tensor_type_proto(self.element_type, self.shape)


Inputs = Sequence[OnnxTensor | None]  # None is an optional input that is left out.


def stored_tensor(stored: TensorProto | onnx.SparseTensorProto) -> OnnxTensor:
    if isinstance(stored, onnx.SparseTensorProto):
        return OnnxTensor(stored.values.data_type, tuple(stored.dims), is_constant=True)
    tensor = OnnxTensor(stored.data_type, tuple(stored.dims), is_constant=True)
    # For external data, `to_array` would open whichever file the model names.
    if tensor.elements <= MAX_VALUE_ELEMENTS and stored.data_location != TensorProto.EXTERNAL:
        with contextlib.suppress(Exception):  # Stripped models keep their weights' shapes only.
            tensor.value = numpy_helper.to_array(stored)
    return tensor


def dimensions(type_proto: onnx.TypeProto | None) -> list[int | None] | None:
    """None for an unknown rank, and for each dimension without a number."""
    tensor_type = _tensor_type(type_proto)
    if not tensor_type.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in tensor_type.shape.dim]


def typed_tensor(type_proto: onnx.TypeProto) -> OnnxTensor:
    """A tensor of that type, with 1 for each dimension without a number."""
    sizes = dimensions(type_proto)
    is_container = type_proto.WhichOneof("value") in ("sequence_type", "optional_type")
    return OnnxTensor(
        _tensor_type(type_proto).elem_type or TensorProto.FLOAT,
        tuple(1 if size is None else size for size in sizes or ()),
        is_guess=sizes is None or None in sizes,
        container=type_proto if is_container else None,
    )


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.type}


def constant_tensor(node: onnx.NodeProto) -> OnnxTensor:
    """The output of a Constant node."""
    value = next(iter(attributes(node).values()), 0)
    if isinstance(value, TensorProto | onnx.SparseTensorProto):
        return stored_tensor(value)
    array = np.asarray(value)
    if array.dtype.kind not in "if":
        return OnnxTensor(TensorProto.STRING, array.shape, is_constant=True)
    return stored_tensor(numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64)))


def _tensor_type(type_proto: onnx.TypeProto | None) -> Any:
    type_proto = type_proto or onnx.TypeProto()
    kind = type_proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _tensor_type(getattr(type_proto, kind).elem_type)
    return type_proto.sparse_tensor_type if kind == "sparse_tensor_type" else type_proto.tensor_type

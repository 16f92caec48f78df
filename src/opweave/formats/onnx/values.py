"""The small arithmetic by which exported models compute shapes, such as Shape, Gather, Div, Concat before a Reshape.

ONNX's own data propagation stops at Div, Where and Range, and every shape after that would be unknown.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opweave.formats.onnx.tensors import MAX_VALUE_ELEMENTS, Array, Inputs, OnnxTensor, attributes, stored_tensor

_SAME_ELEMENTS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": np.divide,  # The cast to an integer output truncates, as ONNX does.
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Round": np.round,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}


def fill_values(node: onnx.NodeProto, inputs: Inputs, outputs: list[OnnxTensor]) -> None:
    """Gives small outputs their values, where those follow from what is known."""
    if not outputs or any(output.is_guess or output.elements > MAX_VALUE_ELEMENTS for output in outputs):
        return
    if node.op_type not in ("Shape", "Size") and any(tensor and tensor.value is None for tensor in inputs):
        return
    try:
        with np.errstate(all="ignore"):
            for output, value in zip(outputs, _values(node, inputs, outputs), strict=False):
                element_type = helper.tensor_dtype_to_np_dtype(output.element_type)
                output.value = np.asarray(value).astype(element_type).reshape(output.shape)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return  # The node makes no sense for these inputs, so its value stays unknown.


def _values(node: onnx.NodeProto, inputs: Inputs, outputs: list[OnnxTensor]) -> list[Any]:
    values: list[Any] = [tensor.value if tensor else None for tensor in inputs]
    options, shape = attributes(node), outputs[0].shape
    axis = options.get("axis", 0)
    match node.op_type:
        case "Shape" if inputs[0]:
            return [inputs[0].shape[options.get("start") : options.get("end")]]
        case "Size" if inputs[0]:
            return [inputs[0].elements]
        case op_type if op_type in _SAME_ELEMENTS:
            return values[:1]
        case op_type if op_type in _ELEMENTWISE:
            return [_ELEMENTWISE[op_type](*values)]
        case "Concat":
            return [np.concatenate(values, axis)]
        case "ConstantOfShape":
            return [np.full(shape, stored_tensor(options["value"]).value if "value" in options else 0)]
        case "Expand":
            return [np.broadcast_to(values[0], shape)]
        case "Gather":
            return [np.take(values[0], values[1], axis)]
        case "Range":
            return [values[0] + values[2] * np.arange(shape[0])]
        case "ReduceProd" if outputs[0].elements == 1:
            return [np.prod(values[0])]
        case "Slice":
            return [_slice(*values) if values[1:] else _slice(values[0], **options)]
        case "Split":
            return np.split(values[0], np.cumsum([output.shape[axis] for output in outputs[:-1]]), axis)
        case "Transpose":
            return [np.transpose(values[0], options.get("perm"))]
    return []


def _slice(value: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    ranges = [slice(None)] * value.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        ranges[at if axes is None else axes[at]] = slice(int(start), int(end), 1 if steps is None else int(steps[at]))
    return value[tuple(ranges)]

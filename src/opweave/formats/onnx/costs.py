"""The estimated time of one ONNX node, from the shapes of its inputs and outputs."""

import math
from collections.abc import Sequence

import onnx

from opweave.core.estimates import estimate_s
from opweave.formats.onnx.shapes import STAND_INS
from opweave.formats.onnx.tensors import Inputs, OnnxTensor, attributes

_MOVE_NO_DATA = {"Constant", "Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
_READ_WHAT_THEY_WRITE = {
    "EmbedLayerNormalization",
    "Gather",
    "GatherBlockQuantized",
    "GatherElements",
    "GatherND",
    "Slice",
}


def node_s(node: onnx.NodeProto, inputs: Inputs, outputs: Sequence[OnnxTensor]) -> float:
    if node.op_type in _MOVE_NO_DATA:
        return estimate_s()
    written_bytes = sum(tensor.size_bytes for name, tensor in zip(node.output, outputs, strict=True) if name)
    if node.op_type in _READ_WHAT_THEY_WRITE:
        return estimate_s(0, 2 * written_bytes)
    shapes = [tensor.shape if tensor else () for tensor in inputs]
    try:
        multiplications = _multiplications(node, shapes, outputs[0].elements)
    except (IndexError, KeyError):  # A shape is unknown, which has its own note.
        multiplications = 0
    return estimate_s(multiplications, written_bytes + sum(tensor.size_bytes for tensor in inputs if tensor))


def _multiplications(node: onnx.NodeProto, shapes: list[tuple[int, ...]], written: int) -> int:
    op_type = node.op_type
    if op_type in STAND_INS:
        op_type, positions = STAND_INS[op_type]
        shapes = [shapes[at] for at in positions]
    first = shapes[0]
    match op_type:
        case "Conv" | "ConvInteger" | "DeformConv" | "NhwcConv":
            return written * math.prod(shapes[1][1:])
        case "QLinearConv":
            return written * math.prod(shapes[3][1:])
        case "ConvTranspose":
            return math.prod(first) * math.prod(shapes[1][1:])
        case "Gemm" | "MatMul" | "MatMulInteger" | "QLinearMatMul" | "MatMulNBits" | "MatMulBnb4":
            return written * first[-2 if attributes(node).get("transA") else -1]
        case "Einsum":
            return _einsum(attributes(node)["equation"].decode(), shapes)
        case "LSTM" | "GRU" | "RNN":
            return first[0] * first[1] * (math.prod(shapes[1]) + math.prod(shapes[2]))
        case "Attention" | "QAttention" if len(shapes[1]) == 2:  # ONNX Runtime's, with the projections built in.
            return math.prod(first) * shapes[1][1] + 2 * written * first[1]
        case "Attention":
            past = shapes[4][-2] if len(shapes) > 4 and shapes[4] else 0
            return (math.prod(first) + written) * (shapes[1][-2] + past)
        case "MultiHeadAttention" | "GroupQueryAttention":
            keys = shapes[1] if len(shapes) > 1 and shapes[1] else first
            return 2 * written * keys[2 if len(keys) == 4 else 1]
    return 0


def _einsum(equation: str, shapes: list[tuple[int, ...]]) -> int:
    """Contracts the operands from left to right."""
    left, _, result = equation.replace(" ", "").partition("->")
    terms = left.replace("...", ".").split(",")
    sizes = {".": 1}  # The dimensions under an ellipsis count as one.
    for term, shape in zip(terms, shapes, strict=False):
        before, dot, after = term.partition(".")
        end = len(shape) - len(after)
        merged = [*shape[: len(before)], math.prod(shape[len(before) : end]), *shape[end:]] if dot else shape
        for label, size in zip(term, merged, strict=False):
            sizes[label] = max(size, sizes.get(label, 1))
    if "->" not in equation:
        result = "." + "".join(label for label in sizes if left.count(label) == 1)
    total, held = 0, set(terms[0])
    for at, term in enumerate(terms[1:], 2):
        held |= set(term)
        total += math.prod(sizes[label] for label in held)
        held &= set(result + "".join(terms[at:]))
    return total

"""A node's time, estimated from its shapes."""

import math

from opweave.core.estimates import estimate_s
from opweave.formats.tensorflow.layout_rules import GATHERS
from opweave.formats.tensorflow.nodes import CONSTANTS, FORWARDERS, VARIABLES, TfNode, words
from opweave.formats.tensorflow.shape_rules import (
    CONVOLUTIONS,
    FILTER_GRADIENTS,
    INPUT_GRADIENTS,
    MATRIX_PRODUCTS,
    einsum_sizes,
)
from opweave.formats.tensorflow.tensors import MAX_ELEMENTS, TfTensor

_NO_WORK = (VARIABLES | CONSTANTS | FORWARDERS) | words("""NoOp Placeholder PlaceholderV2 PlaceholderWithDefault
    IdentityN ReadVariableOp Merge RefMerge LoopCond ControlTrigger _Arg _Retval""")
_NO_COPY = words("""Shape ShapeN Size Rank VariableShape Reshape Squeeze ExpandDims EnsureShape Bitcast StackPush
    StackPushV2 StackPop StackPopV2 StackV2 TensorListGetItem TensorListSetItem TensorListPushBack TensorListPopBack""")
_READS_A_PART = GATHERS | words("GatherNd ResourceGatherNd Slice StridedSlice")


def estimate_node_s(node: TfNode, inputs: list[TfTensor], outputs: list[TfTensor], variables: int) -> float:
    """The first `variables` inputs are taken by reference or handle."""
    if node.op in _NO_WORK:
        return 0.0
    if node.op in _NO_COPY:
        return estimate_s()
    written = sum(tensor.size_bytes for tensor in outputs)
    if node.op in _READS_A_PART:
        return estimate_s(0, 2 * written)
    if variables and ("Scatter" in node.op or "SparseApply" in node.op):  # Only the given rows change.
        return estimate_s(0, (1 + 2 * variables) * sum(tensor.size_bytes for tensor in inputs[variables:]))
    if variables:
        written = sum(tensor.size_bytes for tensor in inputs[:variables])
    try:
        multiplications = min(_multiplications(node, inputs, outputs), MAX_ELEMENTS)
    except (ValueError, LookupError, ArithmeticError):  # A shape is unknown, or does not fit the operator.
        multiplications = 0
    return estimate_s(multiplications, written + sum(tensor.size_bytes for tensor in inputs))


def _multiplications(node: TfNode, inputs: list[TfTensor], outputs: list[TfTensor]) -> int:
    if node.op in MATRIX_PRODUCTS:
        return outputs[0].elements * inputs[0].dims[-2 if node.flag("transpose_a", "adj_x") else -1]
    if node.op == "Einsum":
        sizes, batch = einsum_sizes(node, inputs)
        return math.prod(sizes.values()) * math.prod(batch)
    if node.op in CONVOLUTIONS:
        kernel, result = inputs[1], outputs[0]
    elif node.op in INPUT_GRADIENTS:
        kernel, result = inputs[1], inputs[2]
    elif node.op in FILTER_GRADIENTS:
        kernel, result = outputs[0], inputs[2]
    else:
        return 0
    return result.elements * math.prod(kernel.dims[: -2 if node.op.startswith("Depthwise") else -1])

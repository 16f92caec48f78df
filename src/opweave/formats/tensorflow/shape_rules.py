"""The shapes of common operators' outputs, gradients included.

A rule may raise ValueError, LookupError or ArithmeticError when it cannot tell. Types are found elsewhere.
"""

import math
import operator
from collections.abc import Callable
from itertools import zip_longest

from opweave.formats.tensorflow import layout_rules
from opweave.formats.tensorflow.nodes import FORWARDERS, SWITCHES, TfNode, words
from opweave.formats.tensorflow.tensors import MAX_VALUES, Shape, TfTensor, vector

Rule = Callable[[TfNode, list[TfTensor]], list[TfTensor]]

MATRIX_PRODUCTS = words("MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 _FusedMatMul")
CONVOLUTIONS = words("Conv2D Conv3D DepthwiseConv2dNative _FusedConv2D")
FILTER_GRADIENTS = words("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
INPUT_GRADIENTS = words("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    **dict.fromkeys(("Div", "FloorDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "FloorMod"), operator.mod),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Maximum": max,
    "Minimum": min,
}


def _broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(0 if 0 in column else max(column) for column in columns)[::-1]


def _elementwise(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    known = [tensor.shape for tensor in inputs if tensor.shape is not None]
    if len(known) < len(inputs) and not any(known):
        return []
    values = None
    if node.op in _ARITHMETIC and inputs[0].values and inputs[1].values:
        left, right = inputs[0].ints, inputs[1].ints
        pairs = range(max(len(left), len(right)))
        values = tuple(_ARITHMETIC[node.op](left[index % len(left)], right[index % len(right)]) for index in pairs)
    return [TfTensor(_broadcast(*known), values=values)]


def _matrix_product(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    left, right = inputs[0].dims, inputs[1].dims
    rows = left[-1 if node.flag("transpose_a", "adj_x") else -2]
    columns = right[-2 if node.flag("transpose_b", "adj_y") else -1]
    return [TfTensor((*_broadcast(left[:-2], right[:-2]), rows, columns))]


def einsum_sizes(node: TfNode, inputs: list[TfTensor]) -> tuple[dict[str, int], Shape]:
    """The size of each letter, and the shape of the ellipsis."""
    sizes: dict[str, int] = {}
    batch: Shape = ()
    for term, tensor in zip(node.text("equation").partition("->")[0].split(","), inputs, strict=True):
        head, _, tail = term.partition("...")
        end = len(tensor.dims) - len(tail)
        sizes.update(zip(head + tail, tensor.dims[: len(head)] + tensor.dims[end:], strict=True))
        batch = _broadcast(batch, tensor.dims[len(head) : end])
    return sizes, batch


def _einsum(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    sizes, batch = einsum_sizes(node, inputs)
    head, dots, tail = node.text("equation").partition("->")[2].partition("...")
    return [TfTensor((*(sizes[key] for key in head), *(batch if dots else ()), *(sizes[key] for key in tail)))]


def _channel_axis(node: TfNode) -> int:
    return 1 if node.text("data_format").startswith("NC") else -1


def _windows(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    """Convolutions and pools."""
    shape = list(inputs[0].dims)
    axes = range(2, len(shape)) if _channel_axis(node) == 1 else range(1, len(shape) - 1)
    if node.op in CONVOLUTIONS:
        *window, fan_in, fan_out = inputs[1].dims
        shape[_channel_axis(node)] = fan_out * (fan_in if node.op.startswith("Depthwise") else 1)
    else:
        window = [(node.numbers("ksize") or inputs[1].ints)[axis] for axis in axes]
    strides, dilations = node.numbers("strides") or inputs[2].ints, node.numbers("dilations") or [1] * len(shape)
    for axis, size in zip(axes, window, strict=True):
        if node.text("padding") != "SAME":
            padding = sum(node.numbers("explicit_paddings")[2 * axis : 2 * axis + 2])
            shape[axis] += padding - (size - 1) * dilations[axis]
        shape[axis] = max(-(-shape[axis] // strides[axis]), 1)
    return [TfTensor(tuple(shape))]


def _per_channel(node: TfNode, inputs: list[TfTensor]) -> TfTensor:
    return TfTensor((inputs[0].dims[_channel_axis(node)],))


def _reduce(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    shape = inputs[0].dims
    axes = {axis % len(shape) for axis in inputs[1].ints} if shape else set()
    kept = [
        1 if axis in axes else size for axis, size in enumerate(shape) if node.flag("keep_dims") or axis not in axes
    ]
    is_product = node.op == "Prod" and inputs[0].values is not None and len(axes) == len(shape)
    return [TfTensor(tuple(kept), values=(math.prod(inputs[0].ints),) if is_product else None)]


def _broadcast_axes(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    """For each operand, the axes along which its gradient is summed."""
    rank = max(len(tensor.ints) for tensor in inputs)
    padded = [(1,) * (rank - len(tensor.ints)) + tensor.ints for tensor in inputs]
    return [vector(axis for axis, size in enumerate(shape) if size == 1) for shape in padded]


def _range(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    steps = range(inputs[0].ints[0], inputs[1].ints[0], inputs[2].ints[0])
    return [vector(steps) if len(steps) <= MAX_VALUES else TfTensor((len(steps),))]


def _fill(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    filled = TfTensor(inputs[0].ints)
    is_small = inputs[1].values and 0 <= filled.elements <= MAX_VALUES
    return [filled._replace(values=inputs[1].ints * filled.elements) if is_small else filled]


def _one_hot(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    shape = list(inputs[0].dims)
    shape.insert(node.number("axis", -1) % (len(shape) + 1), inputs[1].ints[0])
    return [TfTensor(tuple(shape))]


def _like(index: int) -> Rule:
    return lambda node, inputs: [TfTensor(inputs[index].shape)]


def _shape_given_by(index: int) -> Rule:
    return lambda node, inputs: [TfTensor(inputs[index].ints)]


_UNARY = words("""Abs Acos Asin Atan BiasAdd BiasAddV1 Ceil CheckNumerics ClipByValue Cos Cosh Cumprod Cumsum Elu Erf
    Erfc Exp Expm1 Floor IsFinite IsInf IsNan LRN LeakyRelu Log Log1p LogSoftmax LogicalNot LoopCond MatrixBandPart Neg
    OnesLike Reciprocal Inv Relu Relu6 ReverseSequence ReverseV2 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax
    Softplus Softsign Sqrt Square Tan Tanh ZerosLike EluGrad LRNGrad LeakyReluGrad MaxPoolGrad MaxPoolGradV2
    MaxPool3DGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SqrtGrad TanhGrad
    Assign AssignAdd AssignSub ScatterAdd ScatterSub ScatterUpdate TensorScatterUpdate TensorScatterAdd
    FakeQuantWithMinMaxVars FakeQuantWithMinMaxArgs Dequantize""")
_BINARY = words("""AddN Atan2 DivNoNan Equal Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr MulNoNan NotEqual
    Pow RealDiv SelectV2 SquaredDifference TruncateDiv Xdivy Xlogy""")
_SAME = words("Cast EnsureShape PlaceholderWithDefault ReadVariableOp Snapshot StackPop StackPopV2")
_RANDOM = words("""RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessRandomUniform
    StatelessRandomUniformV2 StatelessRandomNormal StatelessRandomNormalV2 StatelessTruncatedNormalV2""")
_BATCH_NORMS = words("""FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 FusedBatchNormGrad FusedBatchNormGradV2
    FusedBatchNormGradV3""")

_RULES_BY_OPS: dict[frozenset[str], Rule] = {
    _UNARY: _like(0),
    _BINARY.union(_ARITHMETIC): _elementwise,
    _SAME | FORWARDERS - SWITCHES: lambda node, inputs: inputs[:1],
    SWITCHES: lambda node, inputs: inputs[:1] * 2,
    words("IdentityN"): lambda node, inputs: inputs,
    words("Merge RefMerge"): lambda node, inputs: [TfTensor(max(inputs, key=lambda x: x.elements).shape), TfTensor(())],
    words("Select StackPush StackPushV2 ResizeBilinearGrad"): _like(1),
    MATRIX_PRODUCTS: _matrix_product,
    words("Einsum"): _einsum,
    CONVOLUTIONS | words("MaxPool MaxPoolV2 AvgPool MaxPool3D AvgPool3D"): _windows,
    _RANDOM | INPUT_GRADIENTS | words("AvgPoolGrad AvgPool3DGrad StridedSliceGrad"): _shape_given_by(0),
    FILTER_GRADIENTS | words("BroadcastTo SparseToDense"): _shape_given_by(1),
    words("ScatterNd"): _shape_given_by(2),
    _BATCH_NORMS: lambda node, inputs: [TfTensor(inputs[0].shape), *[_per_channel(node, inputs)] * 5],
    words("BiasAddGrad"): lambda node, inputs: [_per_channel(node, inputs)],
    words("Sum Mean Prod Max Min All Any ArgMax ArgMin EuclideanNorm"): _reduce,
    words("L2Loss"): lambda node, inputs: [TfTensor(())],
    words("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"): lambda node, inputs: [
        TfTensor(inputs[0].dims[:1]),
        TfTensor(inputs[0].dims),
    ],
    words("TopKV2"): lambda node, inputs: [TfTensor(inputs[0].dims[:-1] + inputs[1].ints)] * 2,
    words("Unique"): lambda node, inputs: [TfTensor(inputs[0].shape)] * 2,  # At most.
    words("UnsortedSegmentSum"): lambda node, inputs: [
        TfTensor((inputs[2].values or inputs[1].dims[:1]) + inputs[0].dims[len(inputs[1].dims) :])
    ],
    words("ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea"): lambda node, inputs: [
        TfTensor((inputs[0].dims[0], *inputs[1].ints, inputs[0].dims[3]))
    ],
    words("Shape ShapeN VariableShape"): lambda node, inputs: [vector(tensor.dims) for tensor in inputs],
    words("Size"): lambda node, inputs: [TfTensor((), values=(math.prod(inputs[0].dims),))],
    words("Rank"): lambda node, inputs: [TfTensor((), values=(len(inputs[0].dims),))],
    words("BroadcastGradientArgs"): _broadcast_axes,
    words("Range"): _range,
    words("Fill"): _fill,
    words("OneHot"): _one_hot,
    **layout_rules.RULES_BY_OPS,
}
RULES = {op: rule for ops, rule in _RULES_BY_OPS.items() for op in ops}

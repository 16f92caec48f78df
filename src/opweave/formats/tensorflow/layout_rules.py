"""Shape rules of the operators that only rearrange elements.

Graphs compute shapes with these same operators, so the rules also carry the values of small integer vectors.
"""

import math
from collections.abc import Callable
from itertools import accumulate

from opweave.formats.tensorflow.nodes import TfNode, words
from opweave.formats.tensorflow.tensors import Shape, TfTensor, vector

GATHERS = words("Gather GatherV2 ResourceGather")
_MAX_OUTPUTS = 4096


def _resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    axis %= len(shape)
    return shape[:axis] + sizes + shape[axis + 1 :]


def _with_axis(shape: Shape, axis: int, size: int) -> Shape:
    axis %= len(shape) + 1
    return (*shape[:axis], size, *shape[axis:])


def _joined(tensors: list[TfTensor]) -> tuple[int, ...] | None:
    if any(tensor.values is None or len(tensor.dims) > 1 for tensor in tensors):
        return None
    return tuple(value for tensor in tensors for value in tensor.ints)


def _reshape(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    shape = inputs[1].ints
    if -1 in shape and inputs[0].shape is not None:
        rest = math.prod(size for size in shape if size != -1)
        shape = _resized(shape, shape.index(-1), max(inputs[0].elements // rest, 1))
    return [TfTensor(shape, values=inputs[0].values)]


def _squeeze(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    shape = inputs[0].dims
    axes = {axis % len(shape) for axis in node.numbers("squeeze_dims")}
    kept = tuple(size for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1))
    return [TfTensor(kept, values=inputs[0].values)]


def _concat(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    (axis,), parts = (inputs[0].ints, inputs[1:]) if node.op == "Concat" else (inputs[-1].ints, inputs[:-1])
    return [TfTensor(_resized(parts[0].dims, axis, sum(part.dims[axis] for part in parts)), values=_joined(parts))]


def _concat_offsets(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    (axis,), shapes = inputs[0].ints, [tensor.ints for tensor in inputs[1:]]
    offsets = accumulate((shape[axis] for shape in shapes[:-1]), initial=0)
    return [vector(_resized((0,) * len(shapes[0]), axis, offset)) for offset in offsets]


def _split(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    if node.op == "Split":
        (axis,) = inputs[0].ints
        shape = inputs[1].dims
        count = node.number("num_split")
        return [TfTensor(_resized(shape, axis, shape[axis] // count))] * min(count, _MAX_OUTPUTS)
    shape = inputs[0].dims
    sizes = inputs[1].ints
    (axis,) = inputs[2].ints
    return [TfTensor(_resized(shape, axis, shape[axis] - sum(sizes) - 1 if size < 0 else size)) for size in sizes]


def _unpack(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    if inputs[0].values and len(inputs[0].dims) == 1:
        return [TfTensor((), values=(value,)) for value in inputs[0].ints]
    return [TfTensor(_resized(inputs[0].dims, node.number("axis")))] * min(node.number("num"), _MAX_OUTPUTS)


def _slice(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    whole = inputs[0]
    starts = inputs[1].values
    sizes = inputs[2].ints
    if -1 in sizes:
        columns = zip(whole.dims, inputs[1].ints, sizes, strict=True)
        sizes = tuple(full - start if size == -1 else size for full, start, size in columns)
    if whole.values and starts and len(sizes) == 1:
        return [vector(whole.ints[starts[0] : starts[0] + sizes[0]])]
    return [TfTensor(sizes)]


def _strided_slice(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    left, strides = list(inputs[0].dims), inputs[3].ints
    values = inputs[0].values if len(left) == 1 else None
    shape: list[int] = []
    for index, stride in enumerate(strides):
        is_ellipsis, is_new, is_dropped, from_start, to_end = (
            node.number(f"{mask}_mask") >> index & 1 for mask in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        if is_ellipsis:
            later = sum(not node.number("new_axis_mask") >> other & 1 for other in range(index + 1, len(strides)))
            shape, left = shape + left[: len(left) - later], left[len(left) - later :]
        elif is_new:
            shape.append(1)
        elif is_dropped:
            left.pop(0)
            values = (values[inputs[1].ints[index]],) if values and inputs[1].values else None
        else:
            part = slice(
                None if from_start else inputs[1].ints[index], None if to_end else inputs[2].ints[index], stride
            )
            shape.append(len(range(left.pop(0))[part]))
            values = values and values[part]
    return [TfTensor(tuple(shape + left), values=values)]


def _gather(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    table = inputs[0]
    indices = inputs[1]
    batch_dims = node.number("batch_dims")
    axis = inputs[2].ints[0] if node.op == "GatherV2" else batch_dims
    is_known = table.values and indices.values is not None and len(table.dims) == 1
    values = tuple(table.ints[index] for index in indices.ints) if is_known else None
    return [TfTensor(_resized(table.dims, axis, *indices.dims[batch_dims:]), values=values)]


def _stitch(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    half = len(inputs) // 2
    pairs = zip(inputs[:half], inputs[half:], strict=True)
    merged = {index: value for indices, part in pairs for index, value in zip(indices.ints, part.ints, strict=True)}
    return [vector(merged[index] for index in range(len(merged)))]


def _padded(shape: Shape, margins: tuple[int, ...], sign: int = 1) -> Shape:
    return tuple(size + sign * sum(margins[2 * axis : 2 * axis + 2]) for axis, size in enumerate(shape))


def _space_and_batch(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    """The two halves of a dilated convolution."""
    (batch, *rest) = inputs[0].dims
    block = inputs[1].ints
    margins = inputs[2].ints
    if node.op == "SpaceToBatchND":
        space = tuple(size // step for size, step in zip(_padded(tuple(rest), margins), block, strict=False))
        return [TfTensor((batch * math.prod(block), *space, *rest[len(block) :]))]
    space = _padded(tuple(size * step for size, step in zip(rest, block, strict=False)), margins, -1)
    return [TfTensor((batch // math.prod(block), *space, *rest[len(block) :]))]


RULES_BY_OPS: dict[frozenset[str], Callable[[TfNode, list[TfTensor]], list[TfTensor]]] = {
    words("Reshape"): _reshape,
    words("Squeeze"): _squeeze,
    words("ExpandDims"): lambda node, inputs: [
        TfTensor(_with_axis(inputs[0].dims, inputs[1].ints[0], 1), values=inputs[0].values)
    ],
    words("Pack"): lambda node, inputs: [
        TfTensor(_with_axis(inputs[0].dims, node.number("axis"), len(inputs)), values=_joined(inputs))
    ],
    words("Unpack"): _unpack,
    words("Concat ConcatV2"): _concat,
    words("ConcatOffset"): _concat_offsets,
    words("Split SplitV"): _split,
    words("Slice"): _slice,
    words("StridedSlice"): _strided_slice,
    GATHERS: _gather,
    words("GatherNd"): lambda node, inputs: [TfTensor(inputs[1].dims[:-1] + inputs[0].dims[inputs[1].dims[-1] :])],
    words("DynamicStitch"): _stitch,
    words("Transpose"): lambda node, inputs: [TfTensor(tuple(inputs[0].dims[axis] for axis in inputs[1].ints))],
    words("InvertPermutation"): lambda node, inputs: [vector(map(inputs[0].ints.index, range(len(inputs[0].ints))))],
    words("Tile"): lambda node, inputs: [
        TfTensor(tuple(size * times for size, times in zip(inputs[0].dims, inputs[1].ints, strict=True)))
    ],
    words("Pad PadV2 MirrorPad"): lambda node, inputs: [TfTensor(_padded(inputs[0].dims, inputs[1].ints))],
    words("SpaceToBatchND BatchToSpaceND"): _space_and_batch,
    # A tensor list has the shape of one item.
    words("TensorListFromTensor"): lambda node, inputs: [TfTensor(inputs[0].dims[1:])],
    words("TensorListGetItem"): lambda node, inputs: [TfTensor(inputs[0].shape)],
    words("TensorListSetItem TensorListPushBack"): lambda node, inputs: [TfTensor(inputs[-1].shape)],
    words("TensorListPopBack"): lambda node, inputs: [TfTensor(inputs[0].shape)] * 2,
    words("TensorListStack"): lambda node, inputs: [TfTensor((node.number("num_elements", -1), *inputs[0].dims))],
}

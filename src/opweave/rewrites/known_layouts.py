"""The operators, types and shapes for which PyTorch's channels_last kernels are known to give its usual results.

The user never asked for those kernels, and on unusual shapes some crash or differ. So this lists what works, and all
else keeps eager's layout. tests/rewrites/results/test_layout_sweep.py tries everything that the list admits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opweave.capture.schemas import schema_of
from opweave.ir.program import Instruction

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_MOST_TAPS, _MOST_TRANSPOSED_TAPS = 32, 16  # Along an axis.
_CHANNEL_BLOCK = 16

# For any shape and type. An operator's name also stands for its form in place and for its gradient.
COPIES = frozenset({"cat", "clone", "copy", "_to_copy", "constant_pad_nd"})
ACTIVATIONS = frozenset(
    {"relu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "silu", "gelu", "elu", "mish", "threshold"}
)
ARITHMETIC = frozenset(
    {
        *("add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "pow", "addcmul", "addcdiv", "lerp"),
        *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh", "sigmoid", "softplus"),
        *("abs", "sgn", "sign", "round", "floor", "ceil", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"),
        *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "nan_to_num", "where", "masked_fill"),
        *("logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not"),
    }
)
# These read channels_last, but do not pass it on.
REDUCTIONS = frozenset({"mean", "sum", "amax"})


def works_in_channels_last(instruction: Instruction) -> bool:
    """For an instruction on images."""
    if instruction.op.namespace != "aten":
        return False
    name = family_of(instruction)
    if name in LAYERS:
        return instruction.args[0].dtype in _FLOATS and LAYERS[name](instruction)
    if name in ARITHMETIC:
        return schema_of(instruction.op).pointwise
    return name in COPIES or name in ACTIVATIONS


def family_of(instruction: Instruction) -> str:
    return instruction.type.removesuffix("_backward").removesuffix("_")


def _arguments(instruction: Instruction) -> dict[str, Any]:
    return dict(zip(schema_of(instruction.op).names, instruction.args, strict=True))


class _Axis(NamedTuple):
    pixels: int
    taps: int
    stride: int
    padding: int
    dilation: int

    def is_ordinary(self) -> bool:
        """Above all, every window has a tap in the image. oneDNN crashes on a row that is all padding."""
        if self.taps > _MOST_TAPS or self.stride > max(self.taps, 2):
            return False
        if self.dilation == 1:
            return self.padding < self.taps
        reach = self.dilation * (self.taps - 1)
        return self.taps > 1 and self.stride == 1 and self.padding <= reach and self.dilation <= self.pixels

    def is_ordinary_when_transposed(self) -> bool:
        return self.dilation == 1 and self.stride <= self.taps <= _MOST_TRANSPOSED_TAPS and self.padding < self.taps


def _is_ordinary_convolution(convolution: Instruction) -> bool:
    given = _arguments(convolution)
    image, weight = given["input"], given["weight"]
    by_axis = (image.sizes[2:], weight.sizes[2:], given["stride"], given["padding"], given["dilation"])
    axes = [_Axis(*(values[at] for values in by_axis)) for at in (0, -1)]  # One value may stand for both axes.
    if given["transposed"]:
        return all(axis.is_ordinary_when_transposed() for axis in axes)
    if not all(axis.is_ordinary() for axis in axes):
        return False
    is_strided_product = weight.sizes[2:] == (1, 1) and max(given["stride"]) > 1
    if is_strided_product and any(given.get("output_mask", ())[1:]):
        return bool(weight.sizes[1] % _CHANNEL_BLOCK == 0)  # oneDNN's weight gradient writes past a partial block.
    return True


def _has_no_dilation(pooling: Instruction) -> bool:
    """Dilated windows can miss the image, and then have no pixel to give their gradient to."""
    return all(step == 1 for step in _arguments(pooling)["dilation"])


def _scales_by_whole_numbers(upsampling: Instruction) -> bool:
    """At other scales, PyTorch's kernels for the two layouts pick different pixels."""
    if upsampling.op._overloadname != "default":
        return False
    image, large = upsampling.args[:2]
    small = upsampling.args[2][2:] if upsampling.type.endswith("_backward") else image.sizes[2:]
    return all(
        after % before == 0 and scale in (None, after // before)
        for before, after, scale in zip(small, large, upsampling.args[-2:], strict=True)
    )


def _any_shape(_: Instruction) -> bool:
    return True


# For floating types, with the test of their shapes.
LAYERS: dict[str, Callable[[Instruction], bool]] = {
    "convolution": _is_ordinary_convolution,
    "native_batch_norm": _any_shape,
    "max_pool2d_with_indices": _has_no_dilation,
    "avg_pool2d": _any_shape,
    "_adaptive_avg_pool2d": _any_shape,
    "adaptive_max_pool2d": _any_shape,
    "upsample_nearest2d": _scales_by_whole_numbers,
    "upsample_bilinear2d": _scales_by_whole_numbers,
}

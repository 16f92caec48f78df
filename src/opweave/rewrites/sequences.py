"""Operators on sequences, as the same operators on images of height 1, where channels_last has kernels."""

from dataclasses import replace
from typing import Any

import torch

from opweave.ir.program import Instruction, Ref

_ON_IMAGES_ONLY = ("pool2d", "upsample")
_WITH_CHANNEL_VECTORS = ("convolution", "native_batch_norm", "native_group_norm")
_WINDOW_AT_HEIGHT_ONE = (1, 0, 1, None, 0)  # Stride, padding, dilation, transposed and output padding.


def as_image(ref: Ref) -> Ref:
    """Of a sequence. Anything else is returned as it is."""
    if len(ref.sizes) != 3:
        return ref
    (batch, channels, length), (*outer, step) = ref.sizes, ref.strides
    return ref._replace(sizes=(batch, channels, 1, length), strides=(*outer, length * step, step))


def as_sequence(image: Ref) -> Ref:
    return image._replace(sizes=(*image.sizes[:2], image.sizes[3]), strides=(*image.strides[:2], image.strides[3]))


def on_images(instruction: Instruction) -> Instruction | None:
    """For a convolution, a normalisation, `cat`, padding or an element-wise operator. None if it has no such form."""
    refs = [*instruction.operands(), *filter(None, instruction.results)]
    if max((len(ref.sizes) for ref in refs), default=0) != 3:
        return instruction
    kind, args = instruction.type, instruction.args
    has_constants = any(isinstance(arg, torch.Tensor) and arg.dim() for arg in args)
    if has_constants or any(name in kind for name in _ON_IMAGES_ONLY):
        return None
    if kind == "cat" and not all(type(part) is Ref and len(part.sizes) == 3 for part in args[0]):
        return None
    lifted = as_image if kind.startswith(_WITH_CHANNEL_VECTORS) else _broadcast_to_image
    results = tuple(ref and lifted(ref) for ref in instruction.results)
    return replace(instruction, args=_with_height(kind, instruction.args_with(lifted)), results=results)


def _broadcast_to_image(ref: Ref) -> Ref:
    if not ref.sizes:  # It takes no part in type promotion, and must stay so.
        return ref
    missing = 3 - len(ref.sizes)
    return as_image(ref._replace(sizes=(1,) * missing + ref.sizes, strides=(0,) * missing + ref.strides))


def _with_height(kind: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if kind == "cat":
        return args[0], (0, 1, 3)[args[1]]
    if kind == "constant_pad_nd" and len(args[1]) > 2:
        return args[0], [*args[1][:2], 0, 0, *args[1][2:]], args[2]
    if kind.startswith("convolution"):
        first = 4 if kind == "convolution_backward" else 3
        last = first + len(_WINDOW_AT_HEIGHT_ONE)
        pairs = zip(_WINDOW_AT_HEIGHT_ONE, args[first:last], strict=True)
        return *args[:first], *(own if height is None else [height, *own] for height, own in pairs), *args[last:]
    return args

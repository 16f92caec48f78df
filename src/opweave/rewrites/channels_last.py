"""Keep the activations of 1-D and 2-D convolutions in channels_last, without touching the user's tensors.

Convolutions start the layout, and other operators pass it on, as far as known_layouts.py admits them. Every other
operator reads a copy in the recorded layout, so views, random draws and outputs see exactly what eager saw. A buffer
keeps its recorded layout if it is an output, or is written by such another operator.
"""

from dataclasses import replace

import torch

from opweave.capture.schemas import schema_of
from opweave.ir.program import Instruction, Program, Ref, row_major
from opweave.rewrites.kernels import is_float32
from opweave.rewrites.known_layouts import REDUCTIONS, works_in_channels_last
from opweave.rewrites.sequences import as_image, as_sequence, on_images

_CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
# PyTorch's own lose the variance in channels_last where the mean is large.
_OWN_KERNELS = {"native_group_norm": "group_norm", "native_group_norm_backward": "group_norm_backward"}


def to_channels_last(program: Program) -> Program:
    images = [item.args[0] for item in program.instructions if _is_convolution(item)]
    if all(len(image.sizes) == 4 and _is_channels_last(image) for image in images):
        return program
    return _Relayout(program).rewrite()


def channels_last_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    batch, channels, *axes = sizes
    between_images, *between_pixels, _ = row_major((batch, *axes, channels))
    return (between_images, 1, *between_pixels)


def _is_channels_last(ref: Ref) -> bool:
    return ref.has_strides(channels_last_strides(ref.sizes))


def _is_convolution(instruction: Instruction) -> bool:
    """Of those that may run in channels_last."""
    if instruction.type not in _CONVOLUTIONS or instruction.op.namespace != "aten":
        return False
    if not all(type(ref) is Ref and len(ref.sizes) in (3, 4) and ref.numel for ref in instruction.args[:2]):
        return False
    lifted = on_images(instruction)
    return lifted is not None and works_in_channels_last(lifted)


def _passes_it_on(instruction: Instruction) -> bool:
    if instruction.ordered or instruction.type in _CONVOLUTIONS or (lifted := on_images(instruction)) is None:
        return False
    if instruction.type in _OWN_KERNELS:
        return is_float32(instruction) and len(instruction.args[0].sizes) in (3, 4)
    return works_in_channels_last(lifted)


def _moved(ref: Ref, base: Ref) -> Ref | None:
    """The same box of elements once the row-major `base` is channels_last; None if `ref` is no such box."""
    if len(ref.sizes) == 3:
        image = _moved(as_image(ref), base)
        return image and as_sequence(image)
    base = as_image(base)
    if ref.dtype != base.dtype or len(ref.sizes) != 4 or not ref.has_strides(base.strides):
        return None
    strides, offset, rest = channels_last_strides(base.sizes), 0, ref.offset
    for size, limit, old, new in zip(ref.sizes, base.sizes, row_major(base.sizes), strides, strict=True):
        start, rest = divmod(rest, old)
        if start + size > limit:
            return None
        offset += start * new
    return ref._replace(offset=offset, strides=strides)


def _in_order_of(layout: torch.memory_format, image: Ref, source: Ref) -> Ref:
    """With its dimensions as that layout has them in memory, and one for all pixels if the `source` allows it."""
    batch, channels, height, width = zip(image.sizes, image.strides, strict=True)
    pixels = [height, width]
    if source.strides[2] == source.sizes[3] * source.strides[3]:
        pixels = [(image.sizes[2] * image.sizes[3], image.strides[3])]
    dims = (batch, *pixels, channels) if layout is torch.channels_last else (batch, channels, *pixels)
    sizes, strides = zip(*dims, strict=True)
    return image._replace(sizes=sizes, strides=strides)


class _Relayout:
    def __init__(self, program: Program) -> None:
        self.source = program
        self.program = program.copy()
        self.program.instructions = []
        self.bases = program.bases()
        self.relaid = self.program.relaid = dict(program.relaid)
        self.copies: dict[int, dict[tuple[Ref, torch.memory_format], Ref]] = {}  # Valid until the buffer is written.
        self.fixed = {ref.buffer for ref in program.outputs}
        for instruction in program.instructions:
            for ref in instruction.operands():
                written = ref.buffer in instruction.writes
                if written and not (_passes_it_on(instruction) and self._can_move(ref)):
                    self.fixed.add(ref.buffer)

    def rewrite(self) -> Program:
        for instruction in self.source.instructions:
            self.program.instructions.append(self._rewritten(instruction))
            for buffer in instruction.writes:
                self.copies.pop(buffer, None)
        return self.program

    def _can_move(self, ref: Ref) -> bool:
        base = self.bases[ref.buffer]
        movable = len(base.sizes) in (3, 4) and base.numel > 0 and base.has_strides(row_major(base.sizes))
        return movable and _moved(ref, base) is not None

    def _rewritten(self, instruction: Instruction) -> Instruction:
        operands = list(instruction.operands())
        relaid_sizes = {as_image(ref).sizes for ref in operands if ref.buffer in self.relaid and self._can_move(ref)}
        convolution = _is_convolution(instruction)
        if not convolution and not (relaid_sizes and _passes_it_on(instruction)):
            any_strides = instruction.type in REDUCTIONS
            return replace(
                instruction, args=instruction.args_with(lambda ref: self._read(ref, instruction, any_strides))
            )

        lifted = on_images(instruction)
        assert lifted is not None
        instruction = lifted
        if name := _OWN_KERNELS.get(instruction.type):
            instruction = replace(instruction, op=getattr(torch.ops.opweave, name).default, label=instruction.type)
        # Filters keep their layout, as do their gradients: our kernel reads either, and PyTorch's copies them itself.
        filters = instruction.args[1 + instruction.type.endswith("_backward")] if convolution else None

        def operand(ref: Ref) -> Ref:
            if ref is filters:
                return self._read(ref, instruction, any_strides=True)
            ref = self._read(ref, instruction, any_strides=True)
            if len(ref.sizes) != 4 or ref.buffer in instruction.writes or not ref.numel:
                return ref
            if _is_channels_last(ref):
                return ref._replace(strides=channels_last_strides(ref.sizes))  # Kernels also look at dimensions of 1.
            # Mixed layouts send kernels down their slow paths. Broadcast operands and channel slices are left alone.
            full_size = ref.sizes in relaid_sizes or not schema_of(instruction.op).pointwise
            if convolution or (full_size and 0 not in ref.strides and ref.strides[1] != 1):
                return self._copy(ref, torch.channels_last, instruction)
            return ref

        args = instruction.args_with(operand)
        moved = 1 if convolution else len(instruction.results)
        results = (*map(self._result, instruction.results[:moved]), *instruction.results[moved:])
        return replace(instruction, args=args, results=results)

    def _result(self, ref: Ref | None) -> Ref | None:
        if ref is None or ref.buffer in self.fixed or not self._can_move(ref):
            return ref
        base = self.bases[ref.buffer]
        self.relaid[ref.buffer] = base._replace(strides=channels_last_strides(base.sizes))
        return _moved(ref, base)

    def _read(self, ref: Ref, reader: Instruction, any_strides: bool) -> Ref:
        if ref.buffer not in self.relaid:
            return ref
        base = self.bases[ref.buffer]
        if any_strides and (moved := _moved(ref, base)):
            return moved
        if _is_channels_last(base):  # The two layouts are the same bytes.
            return ref
        whole = as_image(self.relaid[ref.buffer])
        return ref._replace(buffer=self._copy(whole, torch.contiguous_format, reader).buffer)

    def _copy(self, ref: Ref, layout: torch.memory_format, reader: Instruction) -> Ref:
        copies = self.copies.setdefault(ref.buffer, {})
        if (ref, layout) not in copies:
            strides = channels_last_strides(ref.sizes) if layout is torch.channels_last else None
            copies[ref, layout] = copy = self.program.new_buffer(ref.dtype, ref.sizes, strides)
            args = (_in_order_of(layout, ref, ref), torch.contiguous_format)
            results = (_in_order_of(layout, copy, ref),)
            clone = Instruction(torch.ops.aten.clone.default, args, results, (), reader.phase, reader.place)
            self.program.instructions.append(replace(clone, origin=reader.origin))
        return copies[ref, layout]

"""A captured step: eager's own operators over strided views of buffers.

Views are not operators here. Each operand says which buffer it looks at and how, so aliasing is
explicit, and a rewrite can change a buffer's layout without knowing what the kernels will return.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from opweave.core.graph import Phase
from opweave.ir.sizes import Lengths, SizeChange


class Ref(NamedTuple):
    """A view of a buffer. A buffer's first Ref, as an input or a result, spans it and has offset 0."""

    buffer: int
    dtype: torch.dtype
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def like(cls, tensor: torch.Tensor, buffer: int, offset: int = 0) -> "Ref":
        return cls(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def extent_bytes(self) -> int:
        """From the start of the buffer to the end of the last element."""
        if 0 in self.sizes:
            return 0
        last = sum([(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)])
        return (self.offset + last + 1) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Row-major in some order of its dimensions."""
        by_stride = sorted(zip(self.strides, self.sizes, strict=True), reverse=True)
        sizes, strides = tuple(size for _, size in by_stride), tuple(stride for stride, _ in by_stride)
        return self._replace(sizes=sizes, strides=strides).has_strides(row_major(sizes))

    def has_strides(self, strides: Sequence[int]) -> bool:
        return all(
            size == 1 or own == other for size, own, other in zip(self.sizes, self.strides, strides, strict=True)
        )


def transposed(ref: Ref) -> Ref:
    """In its last two dimensions."""
    (*outer, rows, columns), (*steps, down, across) = ref.sizes, ref.strides
    return ref._replace(sizes=(*outer, columns, rows), strides=(*steps, across, down))


class Place(NamedTuple):
    """Where in the user's code an operator comes from."""

    layer: str = ""
    source: str = ""
    node: int = -1  # Its position in the traced graph. A backward operator has its forward one's.
    unit: str = ""  # Its layer of a pipeline, if any. No rewrite joins operators of two units.

    def __str__(self) -> str:
        return f"{self.layer} ({self.source})" if self.layer and self.source else self.layer or self.source


@dataclass(slots=True)
class Instruction:
    op: Any  # A torch operator overload.
    args: tuple[Any, ...]  # Every argument of its schema: Refs, lists, constant tensors and plain values.
    results: tuple[Ref | None, ...] = ()  # One per returned tensor; None unless it is a new buffer.
    writes: tuple[int, ...] = ()  # Buffers changed in place.
    phase: Phase = "forward"
    place: Place = field(default_factory=Place)
    ordered: bool = False  # Draws random numbers or has unknown effects, so it keeps its turn among such operators.
    label: str = ""  # What it stands for, if a rewrite made it of other operators.
    origin: int = -1  # In a rewritten program: the position in eager's of the instruction whose turn it takes.
    follows: tuple[int, ...] = ()  # Buffers that it does not need but waits for, to save memory.

    @property
    def type(self) -> str:
        return self.label or str(self.op._opname)

    @property
    def target(self) -> Ref:
        """Of an operator with one result, new or in place."""
        return self.args[0] if self.writes else self.results[0]  # type: ignore[return-value]

    def operands(self) -> Iterator[Ref]:
        for arg in self.args:
            if type(arg) is Ref:
                yield arg
            elif type(arg) is list:
                yield from (item for item in arg if type(item) is Ref)

    def args_with(self, change: Callable[[Ref], Ref]) -> tuple[Any, ...]:
        return tuple(_changed(arg, change) for arg in self.args)


def _changed(arg: Any, change: Callable[[Ref], Ref]) -> Any:
    """No closure: one that calls itself would keep `change`, and the tensors that it sees, until a collection."""
    if type(arg) is list:
        return [_changed(item, change) for item in arg]
    return change(arg) if type(arg) is Ref else arg


@dataclass
class Program:
    instructions: list[Instruction]
    inputs: list[Ref]
    outputs: list[Ref]
    buffer_count: int
    parameter_names: dict[int, str] = field(default_factory=dict)  # By buffer.
    gradient_buffers: dict[int, int] = field(default_factory=dict)  # By the input's buffer.
    relaid: dict[int, Ref] = field(default_factory=dict)  # By buffer: where a rewrite has put its elements instead.
    lengths: Lengths | None = None  # Set if a `Size` may stand wherever an int does.
    unversioned: frozenset[int] = frozenset()  # Inputs' buffers whose versions eager leaves alone, even if it writes.
    digest: str = field(default="", init=False, compare=False)  # Set if it is in the cache. No copy inherits it.

    def as_now(self) -> "Program":
        """With ints for sizes."""
        return self if self.lengths is None else self.with_sizes(SizeChange(lambda size: size.value), None)

    def with_sizes(self, changed: SizeChange, lengths: Lengths | None) -> "Program":
        instructions = [
            replace(item, args=changed(item.args), results=changed(item.results)) for item in self.instructions
        ]
        inputs, outputs, relaid = changed((self.inputs, self.outputs, self.relaid))
        return replace(self, instructions=instructions, inputs=inputs, outputs=outputs, relaid=relaid, lengths=lengths)

    def copy(self) -> "Program":
        return replace(self, instructions=list(self.instructions), inputs=list(self.inputs), outputs=list(self.outputs))

    def new_buffer(self, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Ref:
        self.buffer_count += 1
        return Ref(self.buffer_count - 1, dtype, 0, sizes, row_major(sizes) if strides is None else strides)

    def new_input(self, dtype: torch.dtype, sizes: tuple[int, ...]) -> Ref:
        self.inputs.append(self.new_buffer(dtype, sizes))
        return self.inputs[-1]

    def written_inputs(self) -> list[int]:
        """By position."""
        written = {buffer for instruction in self.instructions for buffer in instruction.writes}
        return [position for position, ref in enumerate(self.inputs) if ref.buffer in written]

    def bases(self) -> dict[int, Ref]:
        """Each buffer's first Ref."""
        results = (ref for instruction in self.instructions for ref in instruction.results if ref is not None)
        return {ref.buffer: ref for ref in (*self.inputs, *results)}


def row_major(sizes: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(sizes):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def any_overlaps(spans: Iterable[tuple[int, int, bool]]) -> bool:
    """Each span of memory has its address, its bytes, and whether it must be apart from all others. They may nest."""
    end_of_any = end_of_apart = 0
    for start, size_bytes, must_be_apart in sorted(spans):
        if start < (end_of_any if must_be_apart else end_of_apart):
            return True
        end_of_any = max(end_of_any, start + size_bytes)
        if must_be_apart:
            end_of_apart = start + size_bytes
    return False


def flat_view(tensor: torch.Tensor, base: Ref) -> torch.Tensor:
    """The whole buffer."""
    return tensor.detach().as_strided((base.extent_bytes // base.dtype.itemsize,), (1,))


def view_of(flat: torch.Tensor, ref: Ref) -> torch.Tensor:
    flat = flat if flat.dtype == ref.dtype else flat.view(ref.dtype)
    return flat.as_strided(ref.sizes, ref.strides, flat.storage_offset() + ref.offset)

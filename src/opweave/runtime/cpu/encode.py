"""Writes a program as the stream of integers that program.h reads."""

import struct
from functools import cache
from typing import Any

import numpy as np
import torch

from opweave.capture.schemas import qualified_name, schema_of
from opweave.ir.program import Program, Ref
from opweave.ir.sizes import Size

_NONE, _BOOL, _INT, _DOUBLE, _STRING, _INTS, _DOUBLES, _BOOLS, _CPU, _NUMBER, _SCALARS, _OPERAND = range(12)
_OPERAND_KINDS = {"Tensor": 0, "List[Tensor]": 1, "List[Optional[Tensor]]": 2}
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_NO_REF = (-1, 0, 0, 0, 0)


@cache
def enum_value(value: torch.dtype | torch.layout | torch.memory_format) -> int:
    """The number that c10 gives it. TorchScript's constants are the one place where Python can read that."""
    if isinstance(value, torch.memory_format):
        return _MEMORY_FORMATS.index(value)
    graph: Any = torch.Graph()
    return int(graph.insertConstant(value).toIValue())


def as_tensor(words: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(words, dtype=np.int64))


class ProgramEncoder:
    def __init__(self, program: Program, kernels: list[list[Any]]) -> None:
        self.words: list[Any] = [program.buffer_count, len(program.inputs)]
        self.strings: list[str] = []
        self.constants: list[torch.Tensor] = []
        self._names: dict[Any, int] = {}
        written = {buffer for instruction in program.instructions for buffer in instruction.writes}
        versioned_from = _first_versioned_writes(program)
        for ref in program.inputs:
            self._ref(ref)
            self.words += (ref.buffer in written, versioned_from.get(ref.buffer, -1))
        self._refs(program.outputs)
        self.words.append(len(program.instructions))
        for instruction, choices in zip(program.instructions, kernels, strict=True):
            self.words += [len(choices), *map(self._name, choices), len(instruction.args)]
            schema = schema_of(instruction.op)
            for arg, kind, optional in zip(instruction.args, schema.types, schema.optional, strict=True):
                self._argument(arg, kind, optional)
            self._refs(instruction.results)
            buffers = {ref.buffer for ref in (*instruction.operands(), *instruction.results) if ref}
            self.words += [len(buffers), *buffers]
        self.sizes = self._take_out_sizes()

    def _take_out_sizes(self) -> list[Size]:
        """The stream ends with a list of pairs: a word that changes, and which of these sizes it is."""
        numbers: dict[Size, int] = {}
        pairs: list[int] = []
        for position, word in enumerate(self.words):
            if type(word) is Size:
                pairs += (position, numbers.setdefault(word, len(numbers)))
                self.words[position] = word.value
        self.words += (len(pairs), *pairs)
        return list(numbers)

    def _name(self, op: Any) -> int:
        if op not in self._names:
            self._names[op] = len(self.strings)
            self.strings += qualified_name(op)
        return self._names[op]

    def _ref(self, ref: Ref | None) -> None:
        if ref is None:
            self.words += _NO_REF
        else:
            rank = len(ref.sizes)
            self.words += (ref.buffer, enum_value(ref.dtype), ref.offset, rank, *ref.sizes, rank, *ref.strides)

    def _refs(self, refs: list[Ref] | tuple[Ref | None, ...]) -> None:
        self.words.append(len(refs))
        for ref in refs:
            self._ref(ref)

    def _argument(self, arg: Any, kind: str, optional: bool) -> None:
        """Where a tensor is required, None stands for an undefined one."""
        if kind not in _OPERAND_KINDS or (arg is None and optional):
            self._value(arg, kind)
        elif isinstance(arg, bool | int | float | Size):
            self.words.append(_NUMBER)
            self._value(arg)
        else:
            items = arg if type(arg) is list else [arg]
            self.words += (_OPERAND, _OPERAND_KINDS[kind], len(items))
            for item in items:
                if type(item) is Ref:
                    self._ref(item)
                else:
                    self.words += (*_NO_REF, -1 if item is None else len(self.constants))
                    self.constants += [] if item is None else [item]

    def _value(self, value: Any, kind: str = "") -> None:
        words = self.words
        if value is None:
            words.append(_NONE)
        elif isinstance(value, list | tuple):
            self._list(value, kind)
        elif isinstance(value, float) or kind == "float":
            words += (_DOUBLE, _bits(value))
        elif isinstance(value, int | Size):
            words += (_BOOL if isinstance(value, bool) else _INT, value)
        elif isinstance(value, str):
            words += (_STRING, len(self.strings))
            self.strings.append(value)
        elif isinstance(value, torch.device):
            words.append(_CPU)
        else:
            words += (_INT, enum_value(value))

    def _list(self, items: list[Any] | tuple[Any, ...], kind: str) -> None:
        if kind == "List[number]":
            self.words += (_SCALARS, len(items))
            for item in items:
                self._value(item)
        elif kind == "List[float]":
            self.words += (_DOUBLES, len(items), *map(_bits, items))
        else:
            self.words += (_BOOLS if kind == "List[bool]" else _INTS, len(items), *items)


def _first_versioned_writes(program: Program) -> dict[int, int]:
    """By buffer. Eager leaves a version alone where the schema does not declare the write."""
    first: dict[int, int] = {}
    for number, instruction in enumerate(program.instructions):
        if instruction.op._schema.is_mutable:
            for buffer in instruction.writes:
                if buffer not in program.unversioned:
                    first.setdefault(buffer, number)
    return first


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])

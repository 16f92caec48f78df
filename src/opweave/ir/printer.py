"""A program as text, with one line for each operator.

    inputs
      %0: f32[8, 6]  # 0.weight
    forward
      %3: f32[5, 8] = addmm(%1, %2, %0[6, 8 by 1, 6], 1, 1)  # 0 (train.py:12)

An operand that is not its buffer's first view shows its sizes, its strides and any offset.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from opweave.ir.program import Instruction, Program, Ref, row_major

_SHORT_TYPES = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def text_of(program: Program) -> str:
    bases, lines = program.bases(), ["inputs"]
    lines += [_line(_declared(ref), program.parameter_names.get(ref.buffer, "")) for ref in program.inputs]
    for phase, instructions in groupby(program.instructions, key=lambda instruction: instruction.phase):
        lines += [phase, *(_line(instruction_text(item, bases), str(item.place)) for item in instructions)]
    lines += ["outputs", *(_line(_operand(ref, bases), "") for ref in program.outputs)]
    return "\n".join(lines) + "\n"


def instruction_text(instruction: Instruction, bases: Mapping[int, Ref]) -> str:
    call = f"{instruction.type}({', '.join(_operand(arg, bases) for arg in instruction.args)})"
    if results := [_declared(ref) for ref in instruction.results if ref]:
        call = f"{', '.join(results)} = {call}"
    if instruction.writes:
        call += f" writes {', '.join(f'%{buffer}' for buffer in instruction.writes)}"
    return call


def _line(code: str, comment: str) -> str:
    return f"  {code}  # {' '.join(comment.split())}" if comment else f"  {code}"


def _declared(ref: Ref) -> str:
    return f"%{ref.buffer}: {_type_name(ref.dtype)}[{_layout(ref)}]"


def _layout(ref: Ref) -> str:
    text = ", ".join(map(str, ref.sizes))
    if str(ref.strides) != str(row_major(ref.sizes)):  # Comparing sizes that change would add conditions on them.
        text += f" by {', '.join(map(str, ref.strides))}"
    return text if str(ref.offset) == "0" else f"{text} from {ref.offset}"


def _type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return next((short + name.removeprefix(long) for long, short in _SHORT_TYPES if name.startswith(long)), name)


def _operand(arg: Any, bases: Mapping[int, Ref]) -> str:
    if type(arg) is Ref:
        return f"%{arg.buffer}" if str(arg) == str(bases[arg.buffer]) else f"%{arg.buffer}[{_layout(arg)}]"
    if type(arg) is list:
        return f"[{', '.join(_operand(item, bases) for item in arg)}]"
    if isinstance(arg, torch.Tensor):
        return repr(arg.item()) if arg.dim() == 0 else f"constant {_type_name(arg.dtype)}{list(arg.shape)}"
    return _type_name(arg) if isinstance(arg, torch.dtype) else repr(arg)

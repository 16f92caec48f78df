"""`OPWEAVE_DEBUG=FOLDER`: writes each program as text, after capture and each rewrite, then its plan and loops."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch

from opweave.capture.user_warnings import warn_user
from opweave.core.errors import OpweaveError
from opweave.core.files import write_atomically
from opweave.core.plan import Plan
from opweave.core.tiles import OPENING, TileTask
from opweave.ir.loops import LoopArguments
from opweave.ir.printer import instruction_text, text_of
from opweave.ir.program import Program
from opweave.kernels.loops.operator import llvm_text_of

_serial_numbers = count(1)


def debug_root() -> str | None:
    return os.environ.get("OPWEAVE_DEBUG")


class DebugFolder:
    """Of one program. It writes nothing unless the variable is set."""

    def __init__(self) -> None:
        root = debug_root()
        self._folder = Path(root).expanduser() / f"{os.getpid()}-{next(_serial_numbers)}" if root else None
        self._stages = count()

    def __bool__(self) -> bool:
        return self._folder is not None

    def write_program(self, stage: str, program: Program) -> None:
        if self:
            self._write(f"{next(self._stages)}-{stage.replace(' ', '-')}.txt", text_of(program.as_now()))

    def write_plan(self, program: Program, plan: Plan, kernels: list[str], tasks: Sequence[TileTask] = ()) -> None:
        """Its operators in the order that they start, each with its cores and its kernel."""
        if not self:
            return
        program = program.as_now()
        bases, lines = program.bases(), [f"made by {plan.made_by}"]
        for number in plan.order:
            op, chain, tile = tasks[number] if tasks else TileTask(number)
            lane, code = ",".join(map(str, plan.lanes[number])), instruction_text(program.instructions[op], bases)
            if tile == OPENING:
                lines.append(f"  on {lane}: make the results of chain {chain}")
            else:
                share = f", tile {tile} of chain {chain}" if chain >= 0 else ""
                lines.append(f"  on {lane}{share}: {code}  # {kernels[op]}")
        self._write("plan.txt", "\n".join(lines) + "\n")
        loops = [item for item in program.instructions if item.op is torch.ops.opweave.loop.default]
        if labels := {LoopArguments(*item.args).code: item.label for item in loops}:
            texts = (_loop_text(f"loop_{number}", *pair) for number, pair in enumerate(labels.items()))
            self._write("loops.ll", "\n".join(texts))

    def _write(self, name: str, text: str) -> None:
        assert self._folder is not None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / name, text.encode())
        except (OSError, OpweaveError) as error:  # That must not stop training.
            self._folder = None
            warn_user(f"opweave cannot write to the folder in OPWEAVE_DEBUG: {error}")


def _loop_text(name: str, code: str, label: str) -> str:
    comments = [f"; {line}" for line in (label, *code.split("; "))]
    return "\n".join([*comments, llvm_text_of(name, code)])

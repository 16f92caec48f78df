"""Puts an optimizer's updates into a program: one operator for each parameter, which works on the optimizer's state."""

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import SETTINGS_PER_GROUP, OptimizerView, UpdateKind
from opweave.capture.record.recording import Stepped
from opweave.ir.program import Instruction, Place, Program, Ref


class RecordedUpdates:
    """Of one optimizer. Its state need not exist yet."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.view = OptimizerView([optimizer])
        self.settings: Ref | None = None
        self._kinds: dict[int, UpdateKind] = {}  # By the parameter's position, as is the next.
        self._state: dict[int, list[Ref | None]] = {}
        self._positions: dict[int, int] = {}  # By the buffer that is updated.

    def described(self, optimizer: int) -> Stepped:
        return Stepped(optimizer, tuple(self._kinds.items()), tuple(self._positions.items()))

    @property
    def state(self) -> list[Ref]:
        return [ref for refs in self._state.values() for ref in refs if ref]

    @property
    def unversioned(self) -> set[int]:
        """A fused optimizer bumps the version of nothing but its step count."""
        fused = [refs[1:] for position, refs in self._state.items() if self._kinds[position].is_fused]
        return {ref.buffer for refs in fused for ref in refs if ref}

    def append(
        self, program: Program, position: int, parameter: Ref, gradient: Ref, kind: UpdateKind, place: Place
    ) -> None:
        """`parameter` is the input at `position`, or what the function has assigned to its `.data`."""
        self._positions[parameter.buffer] = position
        if self.settings is None:
            self.settings = program.new_buffer(torch.float64, (len(self.view.settings), SETTINGS_PER_GROUP))
        if position not in self._state:
            step = program.new_buffer(kind.step_dtype, ()) if kind.step_dtype else None
            layout = parameter.dtype, parameter.sizes, parameter.strides
            self._state[position] = [step, *(program.new_buffer(*layout) if has else None for has in kind.has_state)]
            self._kinds[position] = kind
        row = self.settings._replace(offset=kind.group * SETTINGS_PER_GROUP, sizes=(SETTINGS_PER_GROUP,), strides=(1,))
        args = (parameter, gradient, *self._state[position], row, kind.rule)
        written = tuple(ref.buffer for ref in (parameter, *self._state[position]) if ref)
        place = place._replace(
            layer=program.parameter_names.get(program.inputs[position].buffer, "").rpartition(".")[0]
        )
        program.instructions.append(Instruction(torch.ops.opweave.update.default, args, (), written, "update", place))

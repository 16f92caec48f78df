"""Lowers an epilogue for the executor: one update kernel for each parameter, which reads the optimizer's settings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.optimizers import SETTINGS_PER_GROUP, OptimizerView
from opweave.capture.record.recording import Capture
from opweave.ir.program import Instruction, Place, Program, Ref
from opweave.rewrites.epilogue import BoundEpilogue, Epilogue, Lowering, UpdateBatch
from opweave.rewrites.selfcheck.updates import checked_update_of


class CpuLowering(Lowering):
    """It looks at each parameter only when the optimizers' arrangement has changed."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._stamp: Any = None
        self._epilogue = Epilogue()
        self._known: dict[Epilogue, Epilogue] = {}  # One object for each, which a cache then finds without comparing.
        self._places: list[int] = []  # Among the state's values. Holding the tensors would keep a replaced state alive.

    def bind(self, targets: Sequence[torch.Tensor], view: OptimizerView, max_norm: float | None) -> BoundEpilogue:
        values, state_stamp = view.state_values()
        if (stamp := (view.serial_number, max_norm, list(map(id, targets)), state_stamp)) != self._stamp:
            epilogue, state = self._epilogue_for(targets, view, max_norm)
            self._epilogue = self._known.setdefault(epilogue, epilogue)
            places = {id(value): place for place, value in enumerate(values)}
            self._stamp, self._places = stamp, [places[id(tensor)] for tensor in state]
        if not self._epilogue.batches:
            return BoundEpilogue(self._epilogue)
        return BoundEpilogue(self._epilogue, [view.settings, *map(values.__getitem__, self._places)])

    def _epilogue_for(
        self, targets: Sequence[torch.Tensor], view: OptimizerView, max_norm: float | None
    ) -> tuple[Epilogue, list[torch.Tensor]]:
        clipping, parameters = self._clipping_and_parameters(targets, view, max_norm)
        batches, state = [], []
        for position, parameter in parameters.items():
            if update := checked_update_of(view, parameter, None):
                batches.append(UpdateBatch(update.kind, (position,)))
                state += [tensor for tensor in update.state if tensor is not None]
        if not batches:
            return clipping, []
        return replace(clipping, batches=tuple(batches), table_rows=len(view.settings)), state

    def _append_updates(self, program: Program, epilogue: Epilogue, gradients: dict[int, Ref]) -> None:
        table = program.new_input(torch.float64, (epilogue.table_rows, SETTINGS_PER_GROUP))
        for kind, (position,), _ in epilogue.batches:
            parameter, gradient = program.inputs[position], gradients[position]
            step = program.new_input(kind.step_dtype, ()) if kind.step_dtype else None
            state = [
                program.new_input(parameter.dtype, parameter.sizes, gradient.strides) if present else None
                for present in kind.has_state
            ]
            settings = Ref(table.buffer, table.dtype, kind.group * SETTINGS_PER_GROUP, (SETTINGS_PER_GROUP,), (1,))
            written = tuple(ref.buffer for ref in (parameter, step, *state) if ref)
            place = Place(program.parameter_names.get(parameter.buffer, "").rpartition(".")[0])
            args = (parameter, gradient, step, *state, settings, kind.rule)
            update = Instruction(torch.ops.opweave.update.default, args, (), written, "update", place)
            program.instructions.append(update)
            if kind.is_fused:
                program.unversioned |= {ref.buffer for ref in state if ref}
            else:
                program.unversioned -= {parameter.buffer}

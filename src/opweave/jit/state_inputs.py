"""An optimizer's settings and state as inputs of a recorded program, for as long as they still fit it."""

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.optimizer_reader import OptimizerReader
from opweave.capture.optimizers import OptimizerView, Update
from opweave.capture.record.recording import Stepped
from opweave.runtime.updates import kernel_update_of


class Misfit(enum.Enum):
    NOT_NATIVE = enum.auto()  # The optimizer's own `step()` has to run.
    NO_STATE = enum.auto()  # It has yet to make its state.
    UNUSABLE_STATE = enum.auto()
    OTHER_UPDATES = enum.auto()  # Another program would fit.


class StateInputs:
    def __init__(self, stepped: Stepped, on_cpu: bool) -> None:
        self._kinds, self._on_cpu = stepped.kinds, on_cpu
        self.has_updates = bool(stepped.kinds)
        # The reader holds the optimizer, so the optimizer must own it: a compiled function may outlive both.
        optimizer = effects.optimizers[stepped.optimizer]
        readers = vars(optimizer).setdefault("_opweave_readers", weakref.WeakKeyDictionary())
        readers[self] = OptimizerReader([optimizer])
        self.reader = weakref.proxy(readers[self])
        self.stamp: Any = None
        self._state: list[weakref.ref[torch.Tensor]] = []  # Weak, so that a replaced state is freed.

    def current(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[Any]] | Misfit:
        """The settings and the state. Dynamo guards which parameters the optimizer has."""
        view = self.reader.view()
        if not view.are_all_native:
            return Misfit.NOT_NATIVE
        if (stamp := (view.serial_number, view.state_stamp())) != self.stamp:
            self.stamp, self._state = None, []
            for position, kind in self._kinds:
                parameter = tensors[position]
                if (update := view.update_of(parameter)) is None:
                    return Misfit.NO_STATE
                if not self._is_usable(view, parameter, update):
                    return Misfit.UNUSABLE_STATE
                if update.kind != kind:
                    return Misfit.OTHER_UPDATES
                self._state += [weakref.ref(tensor) for tensor in update.state if tensor is not None]
            self.stamp = stamp
        return view.settings, self.state

    def _is_usable(self, view: OptimizerView, parameter: torch.Tensor, update: Update) -> bool:
        if self._on_cpu:
            return kernel_update_of(view, parameter, None) is not None
        return all(tensor is None or tensor.stride() == parameter.stride() for tensor in update.state[1:])

    @property
    def state(self) -> list[Any]:
        """As `current` last found it."""
        return [reference() for reference in self._state]

"""An optimizer's settings and state as inputs of a recorded program, for as long as they still fit it."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.optimizer_reader import OptimizerReader
from opweave.capture.record.recording import Stepped


class StateInputs:
    def __init__(self, stepped: Stepped) -> None:
        self._kinds = stepped.kinds
        # The reader holds the optimizer, so the optimizer must own it: a compiled function may outlive both.
        optimizer = effects.optimizers[stepped.optimizer]
        readers = vars(optimizer).setdefault("_opweave_readers", weakref.WeakKeyDictionary())
        readers[self] = OptimizerReader([optimizer])
        self._reader = weakref.proxy(readers[self])
        self._stamp: Any = None
        self._places: list[int] = []  # Among the state's values. Holding the tensors would keep a replaced state alive.

    def current(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """None if the program's updates are no longer the optimizer's. Dynamo guards which parameters it has."""
        view = self._reader.view()
        if not view.are_all_native:
            return None
        if not self._kinds:
            return []
        values, state_stamp = view.state_values()
        if (stamp := (view.serial_number, state_stamp)) != self._stamp:
            places = {id(value): place for place, value in enumerate(values)}
            self._stamp, self._places = None, []
            for position, kind in self._kinds:
                if (update := view.update_of(tensors[position])) is None or update.kind != kind:
                    return None
                self._places += [places[id(tensor)] for tensor in update.state if tensor is not None]
            self._stamp = stamp
        return [view.settings, *map(values.__getitem__, self._places)]

"""Notices a layer, a weight or a buffer that is added, removed, replaced or resized between calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.private_api import dict_versions


class ModelWatch:
    """Listing a model's parameters on each call is slow, so it looks at the modules' dictionaries first."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer], with_buffers: bool) -> None:
        self._model, self._optimizers, self._with_buffers = model, optimizers, with_buffers
        self._list()

    def _list(self) -> None:
        modules = list(self._model.modules())
        tables = (table for module in modules for table in (module._modules, module._parameters))
        self._tables = [table for table in tables if isinstance(table, dict)]
        watched = modules if self._with_buffers else []
        self._buffer_tables = [module._buffers for module in watched]
        self._versions = list(dict_versions(self._tables))
        # Some layers put a tensor that they have computed among their parameters.
        self.parameters = [item for item in self._model.parameters() if isinstance(item, torch.nn.Parameter)]
        self._buffer_owners = [module for module in watched if len(module._buffers)]
        self._contents = self._current_contents()

    def _current_contents(self) -> list[Any]:
        members = [list(map(id, group["params"])) for item in self._optimizers for group in item.param_groups]
        return [list(map(torch.Tensor.size, self.parameters)), members, sum(map(len, self._buffer_tables))]

    def has_changed(self) -> bool:
        """Since it was last asked."""
        if list(dict_versions(self._tables)) == self._versions and self._current_contents() == self._contents:
            return False
        before, contents = [*self.parameters, *self._buffer_owners], self._contents
        self._list()
        after = [*self.parameters, *self._buffer_owners]
        return self._contents != contents or list(map(id, after)) != list(map(id, before))

"""Checksums of a worker's weights and optimizer state. They show changes that leave no other trace."""

from typing import Any

import torch

from opweave.distributed.parameter_server.layout import Layout
from opweave.runtime.comm.roll_call import checksum_of


class Contents:
    """Weights are known by their number in the layout."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._weights, self._states = self._current_weights(), self._current_states()

    def _current_weights(self) -> list[Any]:
        return list(map(_checksum, self._layout.parameters))

    def _current_states(self) -> list[dict[Any, Any]]:
        layout = self._layout
        states = (owner.state.get(item, {}) for owner, item in zip(layout.owners, layout.parameters, strict=True))
        return [{key: _checksum(value) for key, value in state.items()} for state in states]

    def written_weights(self) -> list[int]:
        pairs = zip(self._weights, self._current_weights(), strict=True)
        return [number for number, (before, now) in enumerate(pairs) if now != before]

    def changed_states(self) -> tuple[list[int], list[int]]:
        """The weights whose state has been removed, and those whose state has been changed in another way."""
        states = self._current_states()
        changed = [number for number, state in enumerate(states) if state != self._states[number]]
        return [number for number in changed if not states[number]], [number for number in changed if states[number]]


def _checksum(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return checksum_of(value)
    return repr(value) if isinstance(value, int | float | str) else id(value)

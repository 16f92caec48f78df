"""Clipping and updates, where they can follow the backward pass inside the program."""

from dataclasses import dataclass
from typing import Any

import torch

from opweave.capture.optimizers import OptimizerView, UpdateKind
from opweave.capture.program import Program
from opweave.capture.recording import Capture
from opweave.capture.rewrites.updates import append_clipping, append_updates


@dataclass(frozen=True)
class Tail:
    """Numbers are positions among the program's inputs."""

    clipped: tuple[int, ...] = ()
    updates: tuple[tuple[int, UpdateKind], ...] = ()
    groups: int = 0


NO_TAIL = Tail()


class TailFinder:
    """For one capture. It looks at each parameter only when the optimizers' arrangement has changed."""

    def __init__(self) -> None:
        self._stamp: Any = None
        self._tail = NO_TAIL
        self._places: list[int] = []  # Among the state's values. Holding the tensors would keep a replaced state alive.

    def find(
        self, capture: Capture, targets: list[torch.Tensor], view: OptimizerView, clips: bool
    ) -> tuple[Tail, list[torch.Tensor]]:
        """Also returns the inputs that the tail adds."""
        values, arrangement = view.state_values()
        if (stamp := (clips, list(map(id, targets)), arrangement)) != self._stamp:
            self._tail, state = _tail_for(capture, targets, view, clips)
            places = {id(value): place for place, value in enumerate(values)}
            self._stamp, self._places = stamp, [places[id(tensor)] for tensor in state]
        return self._tail, [view.settings, *map(values.__getitem__, self._places)] if self._tail.updates else []


def _tail_for(
    capture: Capture, targets: list[torch.Tensor], view: OptimizerView, clips: bool
) -> tuple[Tail, list[torch.Tensor]]:
    members = [
        (position, target, len(parts) == 1)
        for (position, parts), target in zip(capture.gradients, targets, strict=True)
        if id(target) in view.members
    ]
    clipped: tuple[int, ...] = ()
    if clips:
        kinds = {(target.dtype, dense) for _, target, dense in members}
        if kinds not in ({(torch.float32, True)}, {(torch.float64, True)}):
            return NO_TAIL, []
        clipped = tuple(position for position, _, _ in members)
    updates, state = [], []
    for position, target, dense in members:
        if dense and (update := view.checked_update_of(target, None)):
            updates.append((position, update.kind))
            state += [tensor for tensor in update.state if tensor is not None]
    return Tail(clipped, tuple(updates), len(view.settings) if updates else 0), state


def with_tail(capture: Capture, tail: Tail, max_norm: float | None) -> Program:
    program = capture.program.copy()
    gradients = {position: parts[0] for position, parts in capture.gradients}
    if tail.clipped and max_norm is not None:
        append_clipping(program, [gradients[position] for position in tail.clipped], max_norm)
    if tail.updates:
        updates = [(program.inputs[position], gradients[position], kind) for position, kind in tail.updates]
        append_updates(program, updates, tail.groups)
    return program

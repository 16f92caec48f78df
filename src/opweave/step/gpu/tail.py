"""What follows the backward pass inside a GPU's program: clipping, and the updates of SGD and Adam."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from opweave.capture.program import Program
from opweave.capture.recording import Capture
from opweave.capture.rewrites import device_updates
from opweave.capture.rewrites.device_updates import UpdateBucket
from opweave.capture.rewrites.updates import append_clipping
from opweave.step.call import Call

_BUCKETS = 8


class Tail(NamedTuple):
    """Numbers are positions among the program's inputs."""

    max_norm: float | None = None
    clipped: tuple[int, ...] = ()
    buckets: tuple[UpdateBucket, ...] = ()

    @property
    def updated(self) -> list[int]:
        return [position for bucket in self.buckets for position in bucket.positions]

    def program(self, capture: Capture) -> Program:
        program, gradients = capture.program.copy(), {position: parts[0] for position, parts in capture.gradients}
        if self.max_norm is not None:
            append_clipping(program, [gradients[position] for position in self.clipped], self.max_norm)
        if self.buckets:
            device_updates.append_device_updates(program, self.buckets, gradients)
        return program


def tail_for(
    capture: Capture, tensors: Sequence[torch.Tensor], call: Call
) -> tuple[Tail, list[torch.Tensor], list[torch.Tensor]]:
    """Also returns the inputs that it adds, and the step counts, which stay on the host."""
    view = call.optimizers
    members = [position for position, _ in capture.gradients if view and id(tensors[position]) in view.members]
    dtypes = {tensors[position].dtype for position in members}
    if view is None or not members or (call.max_norm is not None and dtypes not in ({torch.float32}, {torch.float64})):
        return Tail(), [], []
    tail, settings = Tail(call.max_norm, tuple(members) if call.max_norm else ()), view.settings.tolist()
    families: dict[object, list[int]] = {}
    updates = {position: view.update_of(tensors[position]) for position in members}
    for position, update in updates.items():
        if update and update.kind.rule in (device_updates.SGD, device_updates.ADAM):
            step, *state = update.state
            alike = all(own is None or own.stride() == tensors[position].stride() for own in state)
            if alike and (step is None or step.is_cpu):  # Reading a count from the device would wait for it.
                families.setdefault(
                    (update.kind, tensors[position].dtype, None if step is None else step.item()), []
                ).append(position)
    buckets, rows, inputs, steps = [], [], [], []
    for positions in families.values():
        size = -(-len(positions) // _BUCKETS)
        for first in range(0, len(positions), size):
            own = [update for position in positions[first : first + size] if (update := updates[position])]
            (kind, (step, *_)), row = own[0], settings[own[0].kind.group]
            buckets.append(
                UpdateBucket(kind, device_updates.adds_decay(kind.rule, row), tuple(positions[first : first + size]))
            )
            rows.append(device_updates.coefficients(kind.rule, row, 1 if step is None else step.item() + 1))
            inputs += [tensor for update in own for tensor in update.state[1:] if tensor is not None]
            steps += [count for update in own if (count := update.state[0]) is not None]
    if not buckets:
        return tail, [], []
    table = torch.tensor(rows, dtype=torch.float64, device="cpu").to(tensors[members[0]].device, non_blocking=True)
    return tail._replace(buckets=tuple(buckets)), [table, *inputs], steps

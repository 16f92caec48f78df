"""A rank's program, cut where there are weights to wait for or gradients to send."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.record.recording import Capture
from opweave.core.graph import Weight
from opweave.core.rank_plan import RankAction
from opweave.distributed.interpreter import Work
from opweave.ir.pieces import cut
from opweave.ir.program import Ref
from opweave.planners.replica_plan import BACKWARD, FORWARD
from opweave.runtime.cpu.pieces import LoadedPieces, PieceValues, ProfiledProgram
from opweave.runtime.updates import accumulate_gradients


def weights_in(
    profiled: ProfiledProgram, capture: Capture, numbers: Mapping[int, int], weights: Sequence[Weight]
) -> list[Weight]:
    """Say where the program first reads each weight, and completes its gradient. `numbers` are by input."""
    first_use: dict[int, int] = {}
    last_write: dict[int, int] = {}
    for op, instruction in enumerate(profiled.program.instructions):
        for ref in instruction.operands():
            first_use.setdefault(ref.buffer, op)
        last_write.update(dict.fromkeys((*instruction.writes, *(ref.buffer for ref in instruction.results if ref)), op))
    gradients = {position: last_write.get(parts[0].buffer) for position, parts in capture.gradients}
    located = list(weights)
    for position, number in numbers.items():
        use = first_use.get(profiled.program.inputs[position].buffer)
        located[number] = replace(weights[number], first_use=use, gradient=gradients.get(position))
    return located


class Overlap:
    def __init__(
        self,
        profiled: ProfiledProgram,
        capture: Capture,
        actions: Sequence[RankAction],
        gradients: Sequence[Collection[int]],
    ) -> None:
        """`gradients` has, for each backward piece but the last, the inputs whose gradients it completes."""
        self.actions, self.capture = actions, capture
        groups = [action.ops for action in actions if action.name in (FORWARD, BACKWARD)]
        self.first_backward = len(groups) - len(gradients) - 1
        self.pieces = LoadedPieces(profiled, cut(profiled.program, groups), range(len(groups)), in_order=True)
        left = {at: parts[0] for at, parts in capture.gradients}
        self.gradients = [[(at, left.pop(at)) for at in own if at in left] for own in gradients]
        self.gradients.append(list(left.items()))
        given = {ref.buffer for ref in profiled.program.inputs}
        backward = [instruction for instruction in profiled.program.instructions if instruction.phase != "forward"]
        self.backward_writes_inputs = any(given.intersection(instruction.writes) for instruction in backward)
        self.held = Counter(self.pieces.cut.final[ref.buffer] for ref in profiled.program.outputs)


class OverlappedCall:
    """The work behind one call's pieces. It accumulates the gradients."""

    def __init__(self, overlap: Overlap, inputs: Sequence[torch.Tensor]) -> None:
        self._overlap, self._inputs = overlap, inputs
        self._values = PieceValues(
            overlap.pieces, zip(overlap.capture.program.inputs, inputs, strict=True), overlap.held
        )

    @property
    def work(self) -> Work:
        return {FORWARD: self._forward, BACKWARD: self._backward}

    def _forward(self, piece: int) -> None:
        self._values.run(piece, copy_before_writing=False)

    def _backward(self, piece: int) -> None:
        self._values.run(self._overlap.first_backward + piece, copy_before_writing=False)
        made = self._overlap.gradients[piece]
        accumulate_gradients([self._inputs[at] for at, _ in made], [self._values.take_output(ref) for _, ref in made])

    def outputs(self) -> list[Any]:
        take = self._values.take_output
        return [take(output) if type(output) is Ref else output for output in self._overlap.capture.outputs]


def inputs_among(numbers: Mapping[int, int], buckets: Iterable[Sequence[int]]) -> list[list[int]]:
    """Buckets of weights as buckets of inputs. `numbers` are by input."""
    positions = {number: at for at, number in numbers.items()}
    return [[positions[number] for number in bucket if number in positions] for bucket in buckets]

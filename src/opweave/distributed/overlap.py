"""A rank's program, cut where there are weights to wait for or gradients to send."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from opweave.capture.pieces import cut
from opweave.capture.program import Ref
from opweave.capture.recording import Capture
from opweave.core.graph import Phase, Weight
from opweave.planners.data_parallel import BucketPlan, backward_groups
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
        numbers: Mapping[int, int],
        weights: Sequence[Weight],
        forward: Sequence[tuple[int, Sequence[int]]],
        exchange: BucketPlan,
    ) -> None:
        """`forward` is that pass in groups of operators, each after how many arrivals it may start."""
        groups = [*(ops for _, ops in forward), *backward_groups(profiled.graph, weights, exchange)]
        self._capture, self._exchange = capture, exchange
        self._pieces = LoadedPieces(profiled, cut(profiled.program, groups), range(len(groups)), in_order=True)
        self._needed = [needed for needed, _ in forward]
        made = {numbers[at]: (at, parts[0]) for at, parts in capture.gradients if at in numbers}
        self._not_sent = [(at, parts[0]) for at, parts in capture.gradients if at not in numbers]
        self._gradients = [  # By backward piece.
            [made[number] for number in exchange.buckets[position] if number in made] for position in exchange.computed
        ]
        given = {ref.buffer for ref in profiled.program.inputs}
        backward = [instruction for instruction in profiled.program.instructions if instruction.phase != "forward"]
        self.backward_writes_inputs = any(given.intersection(instruction.writes) for instruction in backward)
        self._held = Counter(self._pieces.cut.final[ref.buffer] for ref in profiled.program.outputs)

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        span: Callable[[str, Phase], AbstractContextManager[None]],
        wait_for: Callable[[int], None],
        after_forward: Callable[[], None],
        send: Callable[[int], None],
    ) -> list[Any]:
        """Accumulates the gradients, and returns the graph's outputs. `send` gets each complete bucket's position."""
        frame = PieceValues(self._pieces, zip(self._capture.program.inputs, inputs, strict=True), self._held)

        def accumulate(gradients: list[tuple[int, Ref]]) -> None:
            accumulate_gradients([inputs[at] for at, _ in gradients], [frame.take_output(ref) for _, ref in gradients])

        for piece, needed in enumerate(self._needed):
            wait_for(needed)
            with span("forward", "forward"):
                frame.run(piece, copy_before_writing=False)
        after_forward()
        pieces = range(len(self._needed), len(self._pieces.plans))
        for piece, position, gradients in zip(pieces, self._exchange.computed, self._gradients, strict=False):
            with span(f"bucket {position}", "input_grad"):
                frame.run(piece, copy_before_writing=False)
                accumulate(gradients)
                send(position)
        frame.run(pieces[-1], copy_before_writing=False)
        accumulate(self._not_sent)
        return [frame.take_output(output) if type(output) is Ref else output for output in self._capture.outputs]

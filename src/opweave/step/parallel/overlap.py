"""A rank's program, cut where data parallelism has something to wait for or to send."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opweave.capture.pieces import cut
from opweave.capture.program import Ref
from opweave.capture.recording import Capture
from opweave.planners.data_parallel import Exchange, Weight, backward_groups, forward_groups
from opweave.runtime.cpu.pieces import LoadedPieces, Tuned


def weights_in(tuned: Tuned, capture: Capture, numbers: Mapping[int, int], weights: Sequence[Weight]) -> list[Weight]:
    """Say where the program first reads each weight, and completes its gradient. `numbers` are by input."""
    first_use: dict[int, int] = {}
    last_write: dict[int, int] = {}
    for op, instruction in enumerate(tuned.program.instructions):
        for ref in instruction.operands():
            first_use.setdefault(ref.buffer, op)
        last_write.update(dict.fromkeys((*instruction.writes, *(ref.buffer for ref in instruction.results if ref)), op))
    gradients = {position: last_write.get(parts[0].buffer) for position, parts in capture.gradients}
    located = list(weights)
    for position, number in numbers.items():
        use = first_use.get(tuned.program.inputs[position].buffer)
        located[number] = replace(weights[number], first_use=use, gradient=gradients.get(position))
    return located


class Overlap:
    def __init__(
        self,
        tuned: Tuned,
        capture: Capture,
        numbers: Mapping[int, int],
        weights: Sequence[Weight],
        exchange: Exchange,
        deferred: bool,
    ) -> None:
        self.weights = weights_in(tuned, capture, numbers, weights)
        forward = forward_groups(tuned.graph, self.weights, exchange)
        if not deferred:
            forward = [(len(exchange.buckets), range(forward[-1][1].stop))]
        groups = [*(ops for _, ops in forward), *backward_groups(tuned.graph, self.weights, exchange)]
        self.pieces = LoadedPieces(tuned, cut(tuned.program, groups), range(len(groups)))
        self.needed_buckets = [needed for needed, _ in forward]  # By forward piece.
        made = {numbers[position]: parts[0] for position, parts in capture.gradients if position in numbers}
        self.not_averaged = [(position, parts[0]) for position, parts in capture.gradients if position not in numbers]
        self.gradients: list[list[tuple[int, Ref]]] = [  # By backward piece.
            [(number, made[number]) for number in exchange.buckets[position] if number in made]
            for position in exchange.computed
        ]
        given, backward = (
            {ref.buffer for ref in tuned.program.inputs},
            tuned.program.instructions[forward[-1][1].stop :],
        )
        self.backward_writes_inputs = any(given.intersection(instruction.writes) for instruction in backward)
        self.held = Counter(self.pieces.cut.final[ref.buffer] for ref in tuned.program.outputs)

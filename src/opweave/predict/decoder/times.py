"""How long a decoder's operators, passes and collectives take on given GPUs."""

import math
from collections.abc import Mapping, Sequence

from opweave.core.cluster import Link
from opweave.core.decoder import Training
from opweave.formats.gpu_costs import GpuCosts
from opweave.predict.decoder.gpus import RankGrid, RankGroup
from opweave.predict.decoder.operators import BLOCK, Operator
from opweave.predict.reduction import round_the_ring
from opweave.predict.site import expected_maximum

Phases = tuple[float, float, float]  # The forward pass, the input gradient and the weight gradient.
_ATTENTION_BACKWARD = 2.5  # Of its forward pass: it computes the scores again.
_UPDATE_MOVES = 2  # The optimizer reads and writes all that it keeps for a parameter.


class DecoderTimes:
    def __init__(
        self, operators: Mapping[str, Sequence[Operator]], training: Training, grid: RankGrid, costs: GpuCosts
    ) -> None:
        self._training, self._grid, self.costs = training, grid, costs
        self._waiting = 1 + costs.straggling * expected_maximum(grid.workers)
        self._launch_s = costs.launch_s * (1 + costs.launch_straggling * expected_maximum(training.tensor_parallel))
        self._tensor_ring = self.ring(grid.tensor_group)
        self.passes_s = {kind: self._passes_s(kind, own) for kind, own in operators.items()}

    def hop(self, group: RankGroup) -> Link:
        """From one rank to the next."""
        grid, costs = self._grid, self.costs
        bytes_per_s = grid.host_bytes_per_s * costs.inside_share if group.has_neighbours else math.inf
        if group.hosts == 1:
            return Link(bytes_per_s, costs.inside_latency_s)
        crossing_s = (grid.network.latency_s + costs.network_latency_s) * group.hosts / group.size
        across = grid.network.bytes_per_s * costs.network_share / group.sharing
        across /= 1 + costs.congestion * math.log2(group.hosts / 2)
        return Link(min(bytes_per_s, across), costs.inside_latency_s + crossing_s)

    def ring(self, group: RankGroup) -> Link:
        """An all-reduce. An all-gather and a reduce-scatter each take half as long."""
        return round_the_ring(self.hop(group), group.size) if group.size > 1 else Link()

    def update_s(self, parameters: float) -> float:
        moved_bytes = _UPDATE_MOVES * self._training.bytes_per_parameter * parameters
        return moved_bytes / (self._grid.memory_bytes_per_s * self.costs.update_share)

    def operator_s(self, operator: Operator) -> Phases:
        """On the GPU alone."""
        forward_s, input_s, weight_s = (work_s and work_s + self.costs.kernel_s for work_s in self._work_s(operator))
        return forward_s, input_s, weight_s

    def _work_s(self, operator: Operator) -> Phases:
        costs, flops = self.costs, self._grid.flops / self._waiting
        bytes_per_s = self._grid.memory_bytes_per_s * costs.memory_share / self._waiting
        adding_s = 3 * operator.parameters * self._training.element_bytes / bytes_per_s  # To the earlier gradients.
        if product := operator.product:
            edges = costs.product_side * (1 / product.rows + 1 / product.columns + 1 / product.depth)
            product_s = product.flops * (1 + edges) / (flops * costs.product_share)
            if operator.type == "linear":
                return product_s, product_s, product_s + adding_s
            return product_s, 2 * product_s, 0.0
        if operator.type == "collective":
            forward_s, backward_s = (
                self._tensor_ring.transfer_s(size) if size else 0.0 for size in operator.reduced_bytes
            )
            return forward_s, backward_s, 0.0
        attention_s = operator.attention_flops / (flops * costs.attention_share)
        read_s, back_s = (size_bytes / bytes_per_s for size_bytes in operator.moved_bytes)
        return attention_s + read_s, _ATTENTION_BACKWARD * attention_s + back_s, adding_s

    def _passes_s(self, kind: str, operators: Sequence[Operator]) -> Phases:
        """The host launches ahead of the GPU, so the slower of the two sets the pace.

        Operators differ, and near a tie each side waits at times. So their times add as squares.
        """
        columns = list(zip(*map(self.operator_s, operators), strict=True))
        forward_s, input_s, weight_s = map(sum, columns)
        forwards, inputs, weights = (sum(seconds > 0 for seconds in column) for column in columns)
        if kind == BLOCK and self._training.recompute:
            input_s, inputs = input_s + forward_s, inputs + forwards
        backward_s = input_s + weight_s
        stretch = math.hypot(backward_s, (inputs + weights) * self._launch_s) / backward_s
        return math.hypot(forward_s, forwards * self._launch_s), input_s * stretch, weight_s * stretch

"""A decoder as the layers of a pipeline, and what each rank holds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from opweave.core.cluster import Link
from opweave.core.decoder import Decoder, Sharding, Training
from opweave.core.schedule import Allocation
from opweave.formats.gpu_costs import GpuCosts
from opweave.planners.pipeline.problem import Layer, PipelineProblem
from opweave.predict.decoder.gpus import RankGrid
from opweave.predict.decoder.operators import BLOCK, HEAD, layer_kinds, layer_names, operators_of
from opweave.predict.decoder.times import DecoderTimes
from opweave.predict.memory import Footprint

WHOLE_BACKWARD = ("1f1b", "gpipe")  # The schedules that never put a weight gradient off.


class DecoderLayers:
    def __init__(self, decoder: Decoder, training: Training, grid: RankGrid) -> None:
        self.decoder, self.training, self.grid = decoder, training, grid
        self.operators = operators_of(decoder, training, head_is_apart=grid.stages > 1)
        self.kinds = layer_kinds(decoder)
        self.parameters = {kind: sum(op.parameters for op in own) for kind, own in self.operators.items()}
        self._saved_bytes = {kind: sum(op.saved_bytes for op in own) for kind, own in self.operators.items()}
        self.hidden_bytes = training.tokens * decoder.width * training.element_bytes

    def times(self, costs: GpuCosts) -> DecoderTimes:
        return DecoderTimes(self.operators, self.training, self.grid, costs)

    def problem(self, costs: GpuCosts, schedule: str, microbatches: int) -> PipelineProblem:
        times, grid = self.times(costs), self.grid
        hops = [times.hop(grid.between(stage, stage + 1)) for stage in range(grid.stages - 1)]
        link = min(hops, key=lambda hop: hop.bytes_per_s, default=Link())
        return PipelineProblem(self._layers(times, schedule not in WHOLE_BACKWARD), grid.stages, microbatches, link)

    def within_memory(self, problem: PipelineProblem) -> PipelineProblem:
        reserved_bytes = max(self.passing_bytes([BLOCK]), problem.unplanned_bytes)
        return replace(problem, memory_limit_bytes=max(self.grid.memory_bytes - reserved_bytes, 1))

    def _layers(self, times: DecoderTimes, defers_weight_grads: bool) -> tuple[Layer, ...]:
        """A weight gradient that is put off keeps its product's input and its output's gradient until then."""
        passes_s, sizes = times.passes_s, {}
        for kind, operators in self.operators.items():
            products = [op for op in operators if op.type == "linear" and defers_weight_grads]
            is_recomputed = kind == BLOCK and self.training.recompute
            sizes[kind] = (
                0 if kind == HEAD else self.hidden_bytes // self.training.tensor_parallel,
                round(self.hidden_bytes if is_recomputed else self._saved_bytes[kind]),
                round(sum(op.saved_bytes + op.output_bytes for op in products)),
                round(self._held_bytes[kind]),
            )
        pairs = zip(layer_names(self.decoder), self.kinds, strict=True)
        return tuple(Layer(name, *passes_s[kind], *sizes[kind]) for name, kind in pairs)

    @cached_property
    def even_cuts(self) -> Allocation:
        """Equally many blocks on each stage, as Megatron has them. The head's stage is the last to get a spare one."""
        stages, blocks = self.grid.stages, self.decoder.blocks
        each, spare = divmod(blocks, stages)
        firsts = (1 + stage * each + min(stage, spare) for stage in range(1, stages))
        return Allocation((0, *firsts), tuple(range(stages)))

    def passing_bytes(self, kinds: Sequence[str]) -> float:
        """What a rank with these layers needs beyond their state and saved activations."""
        training = self.training
        # The logits are gone before the first block is computed again.
        again_bytes = self._saved_bytes[BLOCK] if training.recompute else 0
        working_bytes = max(again_bytes - (self._saved_bytes[HEAD] if HEAD in kinds else 0), 0) + 2 * self.hidden_bytes
        if self.grid.replicas == 1 or training.sharding < Sharding.GRADIENTS:
            return working_bytes
        whole_layers = 3 if training.sharding is Sharding.WEIGHTS else 1  # A gradient; the running and next weights.
        return working_bytes + whole_layers * max(map(self.parameters.__getitem__, kinds)) * training.element_bytes

    @cached_property
    def _held_bytes(self) -> dict[str, float]:
        training = self.training
        each = Footprint.of_parameters(1, training.element_bytes, training.bytes_per_parameter)
        each_bytes = each.state_bytes(training.sharding, self.grid.replicas)
        return {kind: count * each_bytes for kind, count in self.parameters.items()}

"""What `opweave pipeline` plans: a measured step, or a language model's config."""

from opweave.core.cluster import Device
from opweave.core.decoder import Decoder, Training
from opweave.formats.assemble import Workload
from opweave.formats.gpu_costs import GpuCosts
from opweave.planners.pipeline.problem import PipelineProblem
from opweave.predict.decoder.gpus import RankGrid
from opweave.predict.decoder.graph import source_of
from opweave.predict.decoder.layers import DecoderLayers
from opweave.predict.layers import layers_of
from opweave.predict.memory import footprint_of
from opweave.predict.pipeline import PipelineModel
from opweave.predict.point import Job
from opweave.predict.site import Site
from opweave.predict.step import step_of

Planned = tuple[PipelineProblem, tuple[Device, ...]]  # With the first device of each stage.


class StepSubject:
    ranks_for_a_stage = 1

    def __init__(
        self, workload: Workload, bytes_per_parameter: float | None, batch_share: float, recomputed: float
    ) -> None:
        footprint = footprint_of(workload, bytes_per_parameter)
        self._layers, self.notes = layers_of(workload, footprint.copies)
        self.source, self.most_stages = workload.file.source, len(self._layers)
        if footprint.weight_bytes:
            self.notes += footprint.notes
        if any(op.phase == "update" for op in workload.graph.ops):
            self.notes.append("Optimizer updates are left out.")
        step = step_of(workload, bytes_per_parameter=bytes_per_parameter).scaled(batch_share)
        self._step = step.keeping(round(1 - recomputed, 9)) if recomputed else step

    def problem(self, site: Site, stages: int, replicas: int, microbatches: int, within_memory: bool) -> Planned:
        """The one that `advise` rates."""
        job = Job("pipeline", microbatches=microbatches, replicas=replicas)
        problem = PipelineModel(self._step, site, job, within_memory).problem(stages * replicas)
        return problem, site.for_job(stages).devices


class DecoderSubject:
    def __init__(self, decoder: Decoder, training: Training, schedule: str | None) -> None:
        self._decoder, self._training, self._schedule = decoder, training, schedule or "auto"
        self.source, self.most_stages = source_of(decoder), decoder.blocks
        self.ranks_for_a_stage = training.tensor_parallel
        self.notes = ["Optimizer updates are left out."]
        if training.tensor_parallel > 1:
            self.notes.append(f"Each device stands for a tensor-parallel group of {training.tensor_parallel} GPUs.")

    def problem(self, site: Site, stages: int, replicas: int, microbatches: int, within_memory: bool) -> Planned:
        ranks_each = replicas * self.ranks_for_a_stage
        cluster = site.for_job(stages * ranks_each)
        layers = DecoderLayers(self._decoder, self._training, RankGrid(cluster, stages, replicas))
        problem = layers.problem(site.costs.gpu or GpuCosts(), self._schedule, microbatches)
        return layers.within_memory(problem) if within_memory else problem, cluster.devices[::ranks_each]

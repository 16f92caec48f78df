"""One worker's step as predictions see it: a forward pass, a backward pass, their weights, and measured times."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from opweave.core.arrays import Floats
from opweave.core.cluster import Device
from opweave.core.costs import curve_s
from opweave.core.errors import OpweaveError
from opweave.core.graph import Graph, Weight
from opweave.formats.assemble import Workload
from opweave.formats.records import StepOptions
from opweave.planners.replica_plan import Overheads
from opweave.predict.memory import Footprint, footprint_of
from opweave.predict.passes import passes_of_graph
from opweave.predict.traced import passes_of_trace
from opweave.predict.weights import BACKWARD

NO_OVERHEADS = Overheads(0.0, 0.0, 0.0, 0.0, 0.0)
_QUARTILE_RANGE = 1.349  # Of a normal distribution.
_NOISY = 0.1
_HOW_TO_RECORD = {
    "PyTorch": "Profile whole training steps, with CPU activity and record_shapes=True.",
    "TensorFlow": "Give the training graph (GraphDef or MetaGraph) as FILE and the trace as --costs, or use "
    "opweave.save_tensorflow_profile.",
    "ONNX": "ONNX models are for inference: use a profile from TrainStep.save_profile, or a layer table.",
    "layer": "Add the column parameter_bytes.",
    "": "Give operators a phase and parameter_bytes, or use a profile from TrainStep.save_profile.",
}


@dataclass(frozen=True)
class WorkerStep:
    workload: Workload
    graph: Graph  # Forward operators first, and no updates.
    samples_s: Floats  # By profiled step and operator: its share of the worker's time.
    weights: tuple[Weight, ...]
    update_s: float = 0.0
    loading_s: float = 0.0
    batch_size: int | None = None
    overheads: Overheads = NO_OVERHEADS
    notes: tuple[str, ...] = ()
    scale: float = 1.0  # On every time: for a batch of another size.
    kept: float = 1.0  # The share of the activations that is not recomputed.
    footprint: Footprint = field(default_factory=Footprint)
    _kinds: dict[str, float] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def seconds(self) -> list[float]:
        return list(self.samples_s.mean(axis=0).tolist())

    @cached_property
    def compute_s(self) -> float:
        return sum(self.seconds)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.size_bytes for weight in self.weights)

    @property
    def is_own_profile(self) -> bool:
        return bool(self.workload.file.profile.weights)

    @property
    def options(self) -> StepOptions:
        return self.workload.file.profile.options or StepOptions()

    @property
    def can_defer_updates(self) -> bool:
        """Clipping and a gradient scaler need all gradients before the first update."""
        return not (self.clips or self.options.grad_scaler)

    @property
    def clips(self) -> bool:
        """An earlier release's profile shows that only in its operators."""
        return self.options.clip_grad_norm is not None or any(op.type == "clipping" for op in self.workload.graph.ops)

    @property
    def is_tensorflow(self) -> bool:
        return self.workload.file.source.kind.startswith("TensorFlow")

    def runs_on_accelerator(self, device: Device) -> bool:
        has_kernels = bool(self.workload.file.source.counts.get("kernels"))
        return device.is_accelerator or (has_kernels and "cpu" not in device.kind)

    @property
    def threads(self) -> int | None:
        """That the profile was taken with."""
        return self.workload.file.profile.threads if self.is_own_profile else None

    @cached_property
    def noise(self) -> float:
        """The standard deviation of the profiled steps' times, as a share, from their quartiles."""
        low, middle, high = np.quantile(self.samples_s.sum(axis=1), [0.25, 0.5, 0.75])
        return float((high - low) / _QUARTILE_RANGE / middle) if middle else 0.0

    def slowdown_with(self, threads: int) -> float:
        """With fewer threads than the profile's."""
        if not self.threads or threads >= self.threads:
            return 1.0
        return curve_s({1: self._one_thread_slowdown, self.threads: 1.0}, threads)

    @cached_property
    def _one_thread_slowdown(self) -> float:
        """Operators take their one-thread times, and the Python around them as long as it did.

        Those times come from few tries, of which the best counts. A settled step's time on any threads bounds them.
        """
        assert self.threads
        profile, ops = self.workload.file.profile, [op for op in self.workload.file.ops if op.seconds_by_threads]
        one_s = sum(max(curve_s(op.seconds_by_threads, 1), fmean(op.samples_s or [0])) for op in ops)
        all_s = sum(curve_s(op.seconds_by_threads, self.threads) for op in ops)
        if not all_s:
            return float(self.threads)
        call_s = max(profile.step_s or all_s, 1e-9)
        return float(np.clip((one_s + max(call_s - all_s, 0.0)) / call_s, 1, self.threads))

    def require_weights(self) -> None:
        if not self.weight_bytes:
            raise OpweaveError(f"It has no tensor sizes, so what would be sent is unknown. {_remedy(self.workload)}")

    def slowdown_on(self, device: Device) -> float:
        """Times are of each operator's fastest kind, at speed 1."""
        if device.kind not in self._kinds:
            costs = self.workload.costs
            own = [time if isinstance(time, float | int) else time.get(device.kind) for time in costs.seconds]
            fastest = costs.fastest_s()  # What a device cannot run, such as an input queue, is its host's job.
            total = sum(best if time is None else time for time, best in zip(own, fastest, strict=True))
            self._kinds[device.kind] = total / sum(fastest)
        return self._kinds[device.kind] / device.speed

    def notes_on(self, devices: Sequence[Device]) -> list[str]:
        """Names the kinds of device that the file has no times for, if it has times by kind."""
        known = {kind for time in self.workload.costs.seconds if not isinstance(time, float | int) for kind in time}
        return [
            f"The file has times for {', '.join(sorted(known))} and none for the kind {kind!r}, so those stand in, "
            "divided by the device's speed."
            for kind in dict.fromkeys(device.kind for device in devices)
            if known and kind not in known
        ]

    def further_calls_s(self, accumulate: int, count: int, generator: np.random.Generator) -> Floats:
        """For each of `count` updates, the computing time of all its calls but one."""
        totals_s = self.samples_s.sum(axis=1)
        draws = generator.multinomial(accumulate - 1, np.full(len(totals_s), 1 / len(totals_s)), count)
        return np.array(draws @ totals_s, float)

    def with_batch(self, size: int) -> "WorkerStep":
        assert self.batch_size
        return replace(self.scaled(size / self.batch_size), batch_size=size)

    def scaled(self, ratio: float) -> "WorkerStep":
        """An extrapolation: time and activations in proportion to the batch."""
        scaled = replace(self, samples_s=self.samples_s * ratio, loading_s=self.loading_s * ratio)
        return replace(scaled, scale=ratio, footprint=self.footprint.with_activations(ratio))

    def keeping(self, share: float) -> "WorkerStep":
        """That share of the activations. The backward pass repeats the rest of the forward pass."""
        is_forward = np.array([op.phase == "forward" for op in self.graph.ops])
        forward_s, backward_s = (self.samples_s[:, part].sum() for part in (is_forward, ~is_forward))
        factors = np.where(is_forward, 1, 1 + (1 - share) * forward_s / (backward_s or 1))
        footprint = replace(self.footprint.with_activations(share), races_eager=False)  # Eager would pass the limit.
        return replace(self, samples_s=self.samples_s * factors, kept=share, footprint=footprint)


def step_of(
    workload: Workload,
    batch_size: int | None = None,
    loading_s: float | None = None,
    bytes_per_parameter: float | None = None,
) -> WorkerStep:
    file, graph = workload.file, workload.graph
    if not any(op.phase in BACKWARD for op in graph.ops):
        raise OpweaveError(f"It has no backward pass, so it is not a training step. {_remedy(workload)}")
    if not sum(workload.costs.fastest_s()):
        raise OpweaveError("No operator in it takes any time.")
    step = WorkerStep(workload, *(passes_of_graph if file.source.has_data_flow else passes_of_trace)(workload))
    if not step.compute_s:
        raise OpweaveError("No operator of its forward or backward pass takes any time.")
    notes, update_s = list(_notes(step)), step.update_s
    overheads = Overheads() if step.is_own_profile else NO_OVERHEADS
    if not any(op.phase == "update" for op in graph.ops):
        update_s = overheads.update_s_per_byte * step.weight_bytes
        counted = "is estimated from the weights' size" if update_s else "counts as 0"
        notes.append(f"The file has no optimizer step, so its time {counted}.")
    if loading_s is None and file.profile.between_calls_s is None and file.source.has_data_flow:
        notes.append("The file has no time for loading data, so it counts as 0; --loading gives one.")
    end, footprint = len(step.graph.ops) - 1, footprint_of(workload, bytes_per_parameter)
    return replace(
        step,
        weights=tuple(replace(item, gradient=end) if item.gradient is None else item for item in step.weights),
        update_s=update_s,
        loading_s=file.profile.between_calls_s or 0.0 if loading_s is None else loading_s,
        batch_size=batch_size or file.profile.batch_size,
        overheads=replace(overheads, update_s_per_byte=update_s / (step.weight_bytes or 1)),
        notes=(*notes, *footprint.notes),
        footprint=footprint,
    )


def _notes(step: WorkerStep) -> list[str]:
    notes = []
    if len(step.samples_s) == 1:
        remedy = " Take some steps after settling before save_profile." * step.is_own_profile
        notes.append(f"The file holds the times of one step, so intervals leave out how steps vary.{remedy}")
    if step.noise > _NOISY:
        notes.append(
            f"The profiled steps vary by {step.noise:.0%}, so the machine was noisy or the batches differ. Intervals "
            "are wider for it; a profile from a quiet machine would narrow them."
        )
    if not step.workload.file.source.has_data_flow:
        notes.append(
            "A trace does not say where weights are read, so the forward pass is taken to mirror the backward pass. "
            "Its own collectives are left out."
        )
    if unknown := sum(weight.gradient is None for weight in step.weights):
        notes.append(
            f"For {unknown:,} of {len(step.weights):,} weights no operator is known to make the gradient, so it is "
            "sent after the backward pass. Give that operator the weight's layer."
        )
    return notes


def _remedy(workload: Workload) -> str:
    return next(remedy for kind, remedy in _HOW_TO_RECORD.items() if workload.file.source.kind.startswith(kind))

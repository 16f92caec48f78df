"""What training needs in memory. `predict`, `advise`, `pipeline` and `place` all count with this.

Figures are of tensors, without the framework itself or its kernels' scratch space.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opweave.core.cluster import Cluster
from opweave.core.decoder import Sharding
from opweave.core.graph import Graph
from opweave.formats.assemble import Workload
from opweave.predict.weights import BACKWARD

_ADAM_COPIES = 2
_FLOAT32_BYTES = 4
# The self-check has an operator's operands in two layouts, three results, their differences, and kernels' own copies.
_CHECKED_COPIES = 10
_HEAP_GAPS, _LARGEST_IN_HEAP_BYTES = 10, 2**25  # As measured under glibc, which maps larger blocks apart.
_UPDATE_COPIES = 3  # The first update is the optimizer's own: a gradient as it arrives, and two temporaries.


@dataclass(frozen=True)
class Footprint:
    """Of one process that trains the whole model."""

    weight_bytes: float = 0  # With frozen ones and buffers.
    gradient_bytes: float = 0
    optimizer_bytes: float = 0
    activation_bytes: float = 0
    notes: tuple[str, ...] = ()
    races_eager: bool = False  # As a TrainStep does at its start.
    listed_bytes: float = 0  # The sum of the file's `parameter_bytes`.
    largest_weight_bytes: float = 0  # Only our own profiles have this and the next.
    largest_activation_bytes: float = 0

    @classmethod
    def of_parameters(cls, count: float, element_bytes: float, bytes_per_parameter: float) -> "Footprint":
        """Whatever the weights and gradients leave of `bytes_per_parameter` is the optimizer's."""
        copy_bytes = count * min(element_bytes, bytes_per_parameter / 2)
        return cls(copy_bytes, copy_bytes, count * bytes_per_parameter - 2 * copy_bytes)

    def state_bytes(self, sharding: Sharding, shards: int) -> float:
        """The weights, gradients and optimizer state on each of that many ranks."""
        sizes_bytes = {
            Sharding.OPTIMIZER: self.optimizer_bytes,
            Sharding.GRADIENTS: self.gradient_bytes,
            Sharding.WEIGHTS: self.weight_bytes,
        }
        return sum(size / shards if sharding >= stage else size for stage, size in sizes_bytes.items())

    def with_activations(self, ratio: float) -> "Footprint":
        largest_bytes = self.largest_activation_bytes * ratio
        return replace(self, activation_bytes=self.activation_bytes * ratio, largest_activation_bytes=largest_bytes)

    @property
    def alone_bytes(self) -> float:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes

    @property
    def update_bytes(self) -> float:
        return _UPDATE_COPIES * self.largest_weight_bytes

    @property
    def checking_bytes(self) -> float:
        return _CHECKED_COPIES * self.largest_activation_bytes if self.races_eager else 0.0

    @property
    def settling_bytes(self) -> float:
        """The most that the start adds: the self-check, the first update, or the gaps that eager leaves in the heap."""
        gaps_bytes = _HEAP_GAPS * min(self.largest_weight_bytes, _LARGEST_IN_HEAP_BYTES) if self.races_eager else 0.0
        return max(self.checking_bytes, self.update_bytes, gaps_bytes)

    @property
    def single_bytes(self) -> float:
        return self.alone_bytes + self.settling_bytes

    @property
    def copies(self) -> float:
        """The bytes that stay in memory for each of the file's `parameter_bytes`."""
        return (self.alone_bytes - self.activation_bytes) / (self.listed_bytes or 1)

    def replica_bytes(self, shards: int = 0, defers: bool = False) -> float:
        """Under data parallelism. Gradients move into buckets, and their means arrive beside those."""
        in_flight_bytes = self.gradient_bytes / (shards or 1)
        if not (defers or shards):
            return self.single_bytes + in_flight_bytes
        # Also the last step's means, or the share of the weights that is sent on. The self-check is over by then.
        held_bytes = self.state_bytes(Sharding.OPTIMIZER, shards or 1) + self.activation_bytes
        return held_bytes + max(self.checking_bytes, 2 * in_flight_bytes + self.update_bytes)

    @property
    def worker_bytes(self) -> float:
        """Of a parameter server's worker. When it closes, the final weights and optimizer state arrive."""
        return (
            self.weight_bytes
            + self.gradient_bytes
            + max(self.activation_bytes + self.checking_bytes, self.optimizer_bytes)
        )

    def server_bytes(self, workers: int, servers: int) -> float:
        """It keeps the model that it began with, and a copy of its share for each worker and for the update."""
        share_bytes = (self.optimizer_bytes + (workers + 1) * self.gradient_bytes) / servers
        return self.weight_bytes + share_bytes + self.update_bytes

    @property
    def start_bytes(self) -> float:
        """Of a rank that has the whole model until it is cut, and profiles one call of it."""
        return self.weight_bytes + self.activation_bytes + self.checking_bytes

    def starts_apart(self, cluster: Cluster) -> bool:
        """Whether a model that is cut has to come from the meta device."""
        return any(device.memory_bytes < self.start_bytes for device in cluster.devices)

    def with_start(self, parts_bytes: Sequence[float], cluster: Cluster) -> list[float]:
        """The peak of each rank that keeps a part of the model."""
        least_bytes = 0.0 if self.starts_apart(cluster) else self.start_bytes
        return [max(size_bytes, least_bytes) for size_bytes in parts_bytes]


def footprint_of(workload: Workload, bytes_per_parameter: float | None = None) -> Footprint:
    recorded = workload.file.profile.memory
    if recorded:
        sizes = recorded.weight_bytes, recorded.gradient_bytes, recorded.optimizer_bytes, recorded.activation_bytes
        footprint = Footprint(
            *sizes,
            races_eager=True,
            largest_weight_bytes=max(op.parameter_bytes for op in workload.graph.ops),
            largest_activation_bytes=recorded.largest_activation_bytes,
        )
    else:
        footprint = _inferred(workload)
    footprint = replace(footprint, listed_bytes=sum(op.parameter_bytes for op in workload.graph.ops))
    if bytes_per_parameter is None:
        return footprint
    parameters = recorded.parameters if recorded else footprint.gradient_bytes / _FLOAT32_BYTES
    own_bytes = footprint.gradient_bytes / (parameters or 1)
    frozen_bytes = footprint.weight_bytes - footprint.gradient_bytes
    trained = Footprint.of_parameters(parameters, own_bytes, bytes_per_parameter)
    note = f"Memory counts {bytes_per_parameter:g} bytes for each of {parameters:,.0f} parameters"
    note += "." if recorded else ", taking the file's sizes to be of float32."
    return replace(
        footprint,
        weight_bytes=frozen_bytes + trained.weight_bytes,
        gradient_bytes=trained.gradient_bytes,
        optimizer_bytes=trained.optimizer_bytes,
        notes=(note,),
    )


def _trained_bytes(workload: Workload) -> float:
    listed_bytes = sum(weight.bytes for weight in workload.file.profile.weights)
    return listed_bytes or sum(op.parameter_bytes for op in workload.graph.ops)


def _inferred(workload: Workload) -> Footprint:
    ops, is_own, trained_bytes = workload.graph.ops, bool(workload.file.profile.weights), _trained_bytes(workload)
    weight_bytes = max(sum(op.parameter_bytes for op in ops), trained_bytes)
    state_bytes = _listed_state_bytes(workload)
    held_bytes = sum(op.memory_bytes for op in ops) - (state_bytes or 0)
    activation_bytes = max(held_bytes - weight_bytes - (trained_bytes if is_own else 0), 0)
    notes = []
    if state_bytes is None:
        state_bytes = _ADAM_COPIES * trained_bytes
        notes.append(
            "Memory counts each weight with its gradient and Adam's two moments; --bytes-per-parameter changes that."
        )
    if not activation_bytes:
        activation_bytes = _read_by_backward_bytes(workload.graph)
    if not activation_bytes:
        notes.append("Memory counts no activations, since the file has none.")
    return Footprint(weight_bytes, trained_bytes, state_bytes, activation_bytes, tuple(notes))


def _listed_state_bytes(workload: Workload) -> float | None:
    """The optimizer's state among the operators' `memory_bytes`, if it is there."""
    ops = workload.graph.ops
    if not any(op.phase == "update" for op in ops):
        return None
    if workload.file.profile.weights:
        return sum(op.memory_bytes for op in ops if op.phase == "update")
    if workload.file.source.kind.startswith("TensorFlow"):  # Its slots are variables that are not trained.
        return sum(op.memory_bytes - op.parameter_bytes for op in ops) or None
    return None


def _read_by_backward_bytes(graph: Graph) -> int:
    read = {source for op in graph.ops if op.phase in BACKWARD for source in op.inputs}
    return sum(
        op.output_bytes for op in map(graph.ops.__getitem__, read) if op.phase == "forward" and not op.memory_bytes
    )


def with_training_memory(workload: Workload, bytes_per_parameter: float | None = None) -> tuple[Graph, list[str]]:
    """Operators also hold the gradients and optimizer state that the file leaves out. Also returns notes.

    Where a graph file gives an operator's `memory_bytes`, that stays as written.
    """
    graph, file = workload.graph, workload.file
    parameter_bytes = sum(op.parameter_bytes for op in graph.ops)
    is_training = any(op.phase in BACKWARD for op in graph.ops)
    if not parameter_bytes or not (is_training or bytes_per_parameter):
        return graph, []
    footprint = footprint_of(workload, bytes_per_parameter)
    listed_bytes = parameter_bytes + (_listed_state_bytes(workload) or 0)
    if file.profile.weights:  # Our own profiles list buffers and gradients too.
        listed_bytes += footprint_of(workload).weight_bytes - parameter_bytes + _trained_bytes(workload)
    missing = (footprint.alone_bytes - footprint.activation_bytes - listed_bytes) / parameter_bytes
    is_by_hand = file.source.kind == "graph file"
    ops = tuple(
        op
        if missing <= 0 or not op.parameter_bytes or (is_by_hand and record.memory_bytes is not None)
        else replace(op, memory_bytes=op.memory_bytes + round(missing * op.parameter_bytes))
        for op, record in zip(graph.ops, file.ops, strict=True)
    )
    if ops == graph.ops:
        return graph, []
    return Graph(ops), [note for note in footprint.notes if "activations" not in note]

"""A step as operators, the buffers between them, and ordering edges."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np

from opweave.core.arrays import Edges
from opweave.core.memory import peak_live_bytes
from opweave.core.ordering import positions_in

Phase = Literal["forward", "input_grad", "weight_grad", "update"]


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    type: str = ""
    phase: Phase = "forward"
    inputs: tuple[int, ...] = ()  # Operators whose results this one reads.
    after: tuple[int, ...] = ()  # Operators it follows because of writes or random numbers.
    layer: str = ""
    signature: str = ""  # Equal for operators of one type and input shapes, which share their costs.
    output_bytes: int = 0
    parameter_bytes: int = 0
    estimate_s: float = 0.0  # A rough one-thread time from shapes alone.
    kernels: int = 1  # How many equivalent implementations there are to choose from.
    input_bytes: tuple[int | None, ...] = ()  # Beside `inputs`: a size makes that input a tensor of its own.
    memory_bytes: int = 0  # Held on its device for the whole step.
    colocate: str = ""  # Operators that share this name share a device.
    origin: int = -1  # Rises through the forward pass; a backward operator has its forward one's. -1 if unknown.


@dataclass(frozen=True, slots=True)
class Buffer:
    """Memory that lives from the start of `producer` to the end of its last user, or of the step if `kept`."""

    size_bytes: int
    producer: int
    users: tuple[int, ...] = ()
    kept: bool = False


@dataclass(frozen=True, slots=True)
class Weight:
    """A trained tensor."""

    size_bytes: int
    kind: Hashable = None  # Only weights of one kind share a bucket.
    first_use: int | None = None  # Operators; None if this graph has none.
    gradient: int | None = None
    name: str = ""


@dataclass(frozen=True)
class Graph:
    """Operators in program order, so every edge points to an earlier one."""

    ops: tuple[Op, ...]
    buffers: tuple[Buffer, ...] = ()
    resident_bytes: int = 0  # Parameters, optimizer state and the batch.
    weights: tuple[Weight, ...] = ()  # Of a captured step.

    @cached_property
    def predecessors(self) -> list[tuple[int, ...]]:
        return [tuple({*op.inputs, *op.after}) for op in self.ops]

    @cached_property
    def successors(self) -> list[list[int]]:
        successors: list[list[int]] = [[] for _ in self.ops]
        for op, predecessors in enumerate(self.predecessors):
            for predecessor in predecessors:
                successors[predecessor].append(op)
        return successors

    @cached_property
    def edges(self) -> Edges:
        """An ordering edge carries an empty tensor."""
        count = len(self.ops)
        sources: list[int] = []
        first = [0]
        own: dict[int, tuple[int, int]] = {}  # Edge -> (tensor, bytes), where that is not its source's output.
        for op in self.ops:
            for edge, size_bytes in enumerate(op.input_bytes, len(sources)):
                if size_bytes is not None:
                    own[edge] = 2 * count + edge, size_bytes
            sources += op.inputs
            for earlier in op.after:
                own[len(sources)] = count + earlier, 0
                sources.append(earlier)
            first.append(len(sources))
        source = np.array(sources, np.int64)
        tensor, sizes = source.copy(), np.array([op.output_bytes for op in self.ops], float)[source]
        if own:
            tensor[list(own)], sizes[list(own)] = zip(*own.values(), strict=True)
        return Edges(np.array(first, np.int64), source, np.repeat(np.arange(count), np.diff(first)), sizes, tensor)

    def memory_changes(self, order: Sequence[int]) -> list[int]:
        """By place in the order: the bytes that its operator allocates, less those freed after the one before."""
        position = positions_in(order)
        changes = [0] * (len(order) + 1)
        for buffer in self.buffers:
            last_use = position[buffer.producer]
            changes[last_use] += buffer.size_bytes
            if not buffer.kept:
                for user in buffer.users:
                    if position[user] > last_use:
                        last_use = position[user]
                changes[last_use + 1] -= buffer.size_bytes
        return changes[:-1]

    @cached_property
    def _ordinary_changes(self) -> list[int]:
        return self.memory_changes(range(len(self.ops)))

    @cached_property
    def ordinary_live_bytes(self) -> list[int]:
        """The memory in use during each operator when they run one by one in program order."""
        return list(accumulate(self._ordinary_changes, initial=self.resident_bytes))[1:]

    @cached_property
    def ordinary_peak_bytes(self) -> int:
        return peak_live_bytes(self._ordinary_changes, self.resident_bytes)

    @cached_property
    def activation_bytes(self) -> int:
        """The most that is in use at one time in program order, without residents and weights' gradients."""
        makers = {(weight.gradient, weight.size_bytes) for weight in self.weights}
        others = tuple(buffer for buffer in self.buffers if (buffer.producer, buffer.size_bytes) not in makers)
        return Graph(self.ops, others).ordinary_peak_bytes

    def remaining_path_s(self, seconds: Sequence[float]) -> list[float]:
        """For each operator, the longest path that starts with it."""
        remaining = list(seconds)
        for op in reversed(range(len(remaining))):
            if successors := self.successors[op]:
                remaining[op] += max([remaining[successor] for successor in successors])
        return remaining

    def critical_path(self, seconds: Sequence[float]) -> list[int]:
        remaining = self.remaining_path_s(seconds)
        path: list[int] = []
        choices: Sequence[int] = range(len(self.ops))
        while choices:
            path.append(max(choices, key=remaining.__getitem__))
            choices = self.successors[path[-1]]
        return path

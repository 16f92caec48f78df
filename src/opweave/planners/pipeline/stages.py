"""An allocation's costs, in the form that the planners loop over.

A micro-batch makes 2S moves through S stages: move s is stage s's forward, and move 2S - 1 - s its backward. Each move
waits for the one before. Code 2S + s is stage s's weight gradient. Micro-batches take every move in rising order, so a
list of codes is a whole schedule: a *sequence*. One without weight gradients is a *skeleton*.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal

from opweave.core.errors import OpweaveError
from opweave.core.memory import peak_live_bytes
from opweave.core.schedule import Action, Allocation, Schedule
from opweave.core.units import format_bytes
from opweave.planners.pipeline.problem import PipelineProblem


class Stages:
    def __init__(self, problem: PipelineProblem, allocation: Allocation, joined: Collection[int] = ()) -> None:
        """The `joined` stages run both gradients as one action, B."""
        self.problem = problem
        self.allocation = allocation
        self.joined = joined
        self.count = count = len(allocation.devices)
        self.moves = 2 * count
        parts = [problem.layers[low:high] for low, high in pairwise((*allocation.first_layers, len(problem.layers)))]
        timed = list(zip(parts, map(problem.speed_of, allocation.devices), strict=True))
        self.forward_s = [sum([layer.forward_s for layer in part]) / speed for part, speed in timed]
        self.input_grad_s = [sum([layer.input_grad_s for layer in part]) / speed for part, speed in timed]
        self.weight_grad_s = [sum([layer.weight_grad_s for layer in part]) / speed for part, speed in timed]
        self.saved_bytes = [sum([layer.saved_bytes for layer in part]) for part in parts]
        self.saved_for_weight_bytes = [sum([layer.saved_for_weight_bytes for layer in part]) for part in parts]
        self.resident_bytes = [sum([layer.resident_bytes for layer in part]) for part in parts]
        self.output_bytes = [part[-1].output_bytes for part in parts]

        # By code.
        self.stage = [*range(count), *reversed(range(count)), *range(count)]
        self.device = [allocation.devices[stage] for stage in self.stage]
        self.seconds = [problem.action_s] * 3 * count
        self.taken_bytes, self.change_bytes = [0] * 3 * count, [0] * 3 * count  # While it runs, and once it has ended.
        self.weight_code = [0] * self.moves  # Of the weight gradient that a move leaves to do, or 0.
        for stage in range(count):
            self._describe(stage)

        # By move: its result's way to the next move.
        self.sending_s, self.latency_s = [0.0] * self.moves, [0.0] * self.moves
        for move in range(self.moves - 1):
            if self.device[move] != self.device[move + 1]:
                self.sending_s[move] = self.output_bytes[min(self.stage[move : move + 2])] / problem.link.bytes_per_s
                self.latency_s[move] = problem.link.latency_s

        # By device.
        self.on_device: list[list[int]] = [[] for _ in range(problem.devices)]
        for stage, device in enumerate(allocation.devices):
            self.on_device[device].append(stage)
        self.load_s = [0.0] * problem.devices  # For one micro-batch.
        for device, seconds in zip(self.device, self.seconds, strict=True):
            self.load_s[device] += seconds
        self.held_bytes = [sum(self.resident_bytes[stage] for stage in own) for own in self.on_device]
        self.room_bytes = [problem.memory_limit_bytes - held for held in self.held_bytes]
        self.growth_bytes = [  # The most that an input gradient adds to what its forward saved.
            max([self.taken_bytes[self.backward(stage)] for stage in own], default=0) for own in self.on_device
        ]
        self.entry_bytes = [sum(self.saved_bytes[stage] for stage in own) for own in self.on_device]

    def _describe(self, stage: int) -> None:
        backward, weight = self.backward(stage), self.moves + stage
        saved, for_weight = self.saved_bytes[stage], self.saved_for_weight_bytes[stage]
        self.seconds[stage] += self.forward_s[stage]
        self.seconds[backward] += self.input_grad_s[stage]
        self.taken_bytes[stage] = self.change_bytes[stage] = saved
        self.taken_bytes[backward] = max(for_weight - saved, 0)
        if stage in self.joined:
            self.seconds[backward] += self.weight_grad_s[stage]
            self.seconds[weight], self.change_bytes[backward] = 0.0, -saved
        else:
            self.seconds[weight] += self.weight_grad_s[stage]
            self.change_bytes[backward], self.change_bytes[weight] = for_weight - saved, -for_weight
            self.weight_code[backward] = weight

    def backward(self, stage: int) -> int:
        return self.moves - 1 - stage

    def most_in_flight(self, device: int) -> int:
        """How many micro-batches the device has room for, each in all its stages."""
        spare, each = self.room_bytes[device] - self.growth_bytes[device], self.entry_bytes[device]
        if spare >= each * self.problem.microbatches:
            return self.problem.microbatches
        return int(spare // each) if spare > 0 else 0

    def least_bytes(self) -> list[int]:
        """By device: the need with one micro-batch at a time."""
        return [sum(sizes) for sizes in zip(self.held_bytes, self.entry_bytes, self.growth_bytes, strict=True)]

    def by_device(self, sequence: Sequence[int]) -> list[list[int]]:
        orders: list[list[int]] = [[] for _ in self.on_device]
        for code in sequence:
            orders[self.device[code]].append(code)
        return orders

    def peak_bytes(self, sequence: Sequence[int]) -> list[int]:
        return [self.device_peak_bytes(device, order) for device, order in enumerate(self.by_device(sequence))]

    def device_peak_bytes(self, device: int, order: Sequence[int]) -> int:
        """`order` has only this device's codes."""
        changes: list[int] = []
        for code in order:
            changes += self._memory_changes[code]
        return peak_live_bytes(changes, self.held_bytes[device])

    @cached_property
    def _memory_changes(self) -> list[tuple[int, ...]]:
        """By code. Only an action that needs more while it runs than it leaves behind makes two changes."""
        return [
            (taken, change - taken) if taken > max(change, 0) else (change,)
            for taken, change in zip(self.taken_bytes, self.change_bytes, strict=True)
        ]

    def schedule(self, sequence: Sequence[int], made_by: str) -> Schedule:
        kinds: list[Literal["F", "I", "W", "B"]] = ["F"] * self.count
        kinds += ["B" if stage in self.joined else "I" for stage in reversed(range(self.count))]
        kinds += ["W"] * self.count
        actions: list[list[Action]] = [[] for _ in self.on_device]
        done = [0] * len(kinds)
        for code in sequence:
            actions[self.device[code]].append(Action(kinds[code], self.stage[code], done[code]))
            done[code] += 1
        return Schedule(self.allocation, tuple(map(tuple, actions)), made_by)


class MemoryLimitError(OpweaveError):
    """A schedule cannot keep to the limit."""


def require_room(need_bytes: Sequence[int], limit_bytes: float, who: str, remedy: str) -> None:
    if (most := max(need_bytes)) > limit_bytes:
        need, limit = format_bytes(most), format_bytes(limit_bytes)
        if need == limit:
            need, limit = f"{most:,} bytes", f"{int(limit_bytes):,} bytes"
        raise MemoryLimitError(
            f"{who} needs {need} on device {need_bytes.index(most)}, but the limit is {limit}. "
            f"Raise the limit, or {remedy}."
        )


def require_room_for_one(stages: Stages) -> None:
    remedy = "use more devices or smaller micro-batches"
    require_room(stages.least_bytes(), stages.problem.memory_limit_bytes, "A single micro-batch", remedy)

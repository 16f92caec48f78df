"""Saves memory by making activations again in the backward pass, the cheapest for their size first.

An activation's recipe leads back through the forward pass as far as inputs and other saved activations. Dropped ones
whose recipes build on each other come back all at once, so such a cluster may only grow to a cap; several caps are
tried. A draw is repeated from the generator's saved state. Ties go to the earlier activation, which is held longest.
O(n log n). Weakness: costs are estimated from shapes, and the choice is greedy.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from opweave.capture.dependencies import estimate_of
from opweave.core.groups import Groups
from opweave.core.memory import peak_live_bytes
from opweave.ir.program import Instruction, Program, Ref
from opweave.rewrites.uses import Uses

aten, ours = torch.ops.aten, torch.ops.opweave
_BACKWARD = ("input_grad", "weight_grad")
_LONGEST_RECIPE = 32
_CAPS = (1 / 4, 1 / 8, 1 / 16, 1 / 64)  # Of all saved bytes.


class _Recipe(NamedTuple):
    steps: list[int]  # Instructions, in order.
    sources: set[int]  # The saved buffers that they read.
    seconds: float


class Recomputation:
    """For a program with ints for sizes."""

    def __init__(self, program: Program) -> None:
        self._program, self._uses, instructions = program, Uses(program), program.instructions
        self._end = max((at for at, item in enumerate(instructions) if item.phase in _BACKWARD), default=0)
        bases = program.bases()
        self._saved_bytes = {
            buffer: bases[buffer].extent_bytes
            for buffer, maker in self._uses.maker.items()
            if instructions[maker].phase == "forward" and buffer not in self._uses.returned
            if any(instructions[user].phase in _BACKWARD for user in self._uses.users[buffer])
        }
        recipes = {buffer: self._recipe_for(buffer) for buffer, size_bytes in self._saved_bytes.items() if size_bytes}
        self._recipes = {buffer: recipe for buffer, recipe in recipes.items() if recipe}

    def within(self, limit_bytes: int) -> tuple[Program | None, int]:
        """The cheapest program whose ordinary peak fits, if any does; and the least peak that was found."""
        fitting, least_bytes = [], ordinary_peak_bytes(self._program)
        for cap in _CAPS:
            order = self._order(cap)
            peak_bytes = ordinary_peak_bytes(self._without(order))
            least_bytes = min(least_bytes, peak_bytes)
            if peak_bytes <= limit_bytes:
                fitting.append(order[: self._fewest(order, limit_bytes)])
        return self._without(min(fitting, key=self._seconds)) if fitting else None, least_bytes

    def keeping(self, share: float, cap: float) -> Program:
        """It saves at most that share of the bytes, or as few as it can."""
        order, excess_bytes = self._order(cap), (1 - share) * sum(self._saved_bytes.values())
        count = 0
        while count < len(order) and excess_bytes > 0:
            excess_bytes -= self._saved_bytes[order[count]]
            count += 1
        return self._without(order[:count])

    def _fewest(self, order: Sequence[int], limit_bytes: int) -> int:
        def fits(count: int) -> bool:
            return ordinary_peak_bytes(self._without(order[:count])) <= limit_bytes

        return bisect_left(range(len(order)), True, key=fits)

    def _seconds(self, dropped: Collection[int]) -> float:
        return sum(self._recipes[buffer].seconds for buffer in dropped)

    def _recipe_for(self, wanted: int) -> _Recipe | None:
        uses, instructions = self._uses, self._program.instructions
        steps: set[int] = set()
        sources: set[int] = set()
        waiting = [wanted]
        while waiting:
            buffer = waiting.pop()
            for step in {uses.maker[buffer], *uses.writers[buffer]} - steps:
                steps.add(step)
                instruction = _without_statistics(instructions[step])
                if len(steps) > _LONGEST_RECIPE or not _can_repeat(instruction, buffer):
                    return None
                for operand in {ref.buffer for ref in instruction.operands()} - {buffer}:
                    writers = uses.writers[operand]
                    if bisect_right(writers, step) != bisect_right(writers, self._end):  # It changes meanwhile.
                        return None
                    if operand in self._saved_bytes:
                        sources.add(operand)
                    elif operand not in uses.given and operand not in uses.returned:
                        waiting.append(operand)
        if any(instructions[user].phase in _BACKWARD for user in uses.users[wanted] if user < max(steps)):
            return None  # A backward pass has read an earlier state of it.
        return _Recipe(sorted(steps), sources, sum(estimate_of(instructions[step]) for step in steps))

    def _order(self, cap: float) -> list[int]:
        """In which to drop them."""
        recipes, sizes_bytes = self._recipes, self._saved_bytes
        neighbours = {buffer: set(recipe.sources) for buffer, recipe in recipes.items()}
        for buffer, recipe in recipes.items():
            for source in recipe.sources & recipes.keys():
                neighbours[source].add(buffer)
        cap_bytes = cap * sum(sizes_bytes.values())
        clusters: Groups[int] = Groups()
        cluster_bytes: dict[int, int] = {}  # By dropped buffer; a leader's is its cluster's.
        for buffer in sorted(recipes, key=lambda buffer: recipes[buffer].seconds / sizes_bytes[buffer]):
            leaders = {clusters.leader(other) for other in neighbours[buffer] if other in cluster_bytes}
            joined_bytes = sizes_bytes[buffer] + sum(cluster_bytes[leader] for leader in leaders)
            if joined_bytes <= cap_bytes or not leaders:
                for leader in leaders:
                    clusters.join(leader, buffer)
                cluster_bytes[buffer] = cluster_bytes[clusters.leader(buffer)] = joined_bytes
        return list(cluster_bytes)

    def _without(self, dropped: Collection[int]) -> Program:
        if not dropped:
            return self._program
        recipes = {buffer: self._recipes[buffer] for buffer in dropped}
        return _Repeater(self._program, recipes, self._saved_bytes.keys() - recipes | self._uses.returned).program


class _Repeater:
    """Writes the program in which each recipe is repeated just before the backward pass needs its result."""

    def __init__(self, program: Program, recipes: dict[int, _Recipe], kept: Collection[int]) -> None:
        self.program, self._originals, self._recipes = program.copy(), program.instructions, recipes
        self.program.instructions, self._kept = [], kept
        self._copies: dict[int, int] = {}  # By the original's buffer.
        self._repeated: set[int] = set()
        self._states: dict[int, Ref] = {}  # By draw: the generator's state before it.
        steps = {step for recipe in recipes.values() for step in recipe.steps}
        for number, instruction in enumerate(self._originals):
            if instruction.phase in _BACKWARD:
                if needed := {ref.buffer for ref in instruction.operands()} & recipes.keys():
                    self._repeat(needed, instruction)
                    instruction = replace(instruction, args=self._on_copies(instruction, needed))
            elif instruction.ordered and number in steps:
                self._states[number] = self._save_state(instruction)
            self.program.instructions.append(instruction)

    def _on_copies(self, instruction: Instruction, buffers: Collection[int]) -> tuple[object, ...]:
        return instruction.args_with(
            lambda ref: ref._replace(buffer=self._copies[ref.buffer]) if ref.buffer in buffers else ref
        )

    def _repeat(self, needed: set[int], reader: Instruction) -> None:
        steps: set[int] = set()
        waiting = list(needed)
        while waiting:
            recipe = self._recipes[waiting.pop()]
            if new := set(recipe.steps) - self._repeated - steps:
                steps |= new
                waiting += recipe.sources & self._recipes.keys()
        self._repeated |= steps
        for step in sorted(steps):
            self._append_copy(step, reader)

    def _append_copy(self, step: int, reader: Instruction) -> None:
        original = _without_statistics(self._originals[step])
        args = self._on_copies(original, self._copies)
        results = tuple(ref and self._new_copy(ref) for ref in original.results)
        writes = tuple(self._copies[buffer] for buffer in original.writes)
        copy = replace(original, args=args, results=results, writes=writes, phase=reader.phase, place=reader.place)
        if not original.ordered:
            self.program.instructions.append(copy)
            return
        begin = _beside(copy, ours.begin_private_draws.default, self._states[step])
        self.program.instructions += (begin, copy, _beside(copy, ours.end_private_draws.default))

    def _new_copy(self, ref: Ref) -> Ref:
        copy = self.program.new_buffer(ref.dtype, ref.sizes, ref.strides)
        if ref.buffer not in self._kept:
            self._copies[ref.buffer] = copy.buffer
        return copy

    def _save_state(self, draw: Instruction) -> Ref:
        state = self.program.new_buffer(torch.uint8, (len(torch.get_rng_state()),))
        saving = Instruction(ours.get_random_state.default, (), (state,), (), draw.phase, draw.place, ordered=True)
        self.program.instructions.append(saving)
        return state


def _beside(draw: Instruction, op: object, *args: Ref) -> Instruction:
    return Instruction(op, args, (), (), draw.phase, draw.place, ordered=True)


def _without_statistics(instruction: Instruction) -> Instruction:
    """A batch norm that is repeated must not count its batch twice."""
    if instruction.op is not aten.native_batch_norm.default or not instruction.args[5]:
        return instruction
    return replace(instruction, args=(*instruction.args[:3], None, None, *instruction.args[5:]), writes=())


def _can_repeat(instruction: Instruction, buffer: int) -> bool:
    has_unknown_effects = instruction.ordered and instruction.op.namespace != "aten"
    return instruction.phase == "forward" and set(instruction.writes) <= {buffer} and not has_unknown_effects


def ordinary_peak_bytes(program: Program) -> int:
    """As its graph's, which takes far longer to make."""
    changes = [0] * (len(program.instructions) + 1)
    sizes_bytes: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for number, instruction in enumerate(program.instructions):
        for ref in filter(None, instruction.results):
            sizes_bytes[ref.buffer], last_use[ref.buffer] = ref.extent_bytes, number
            changes[number] += sizes_bytes[ref.buffer]
        for ref in instruction.operands():
            last_use[ref.buffer] = number
    for buffer in sizes_bytes.keys() - {ref.buffer for ref in program.outputs}:
        changes[last_use[buffer] + 1] -= sizes_bytes[buffer]
    return peak_live_bytes(changes, sum(ref.extent_bytes for ref in program.inputs))

"""Lowers a plan to the words that `LoweredPlan` in lowered_plan.h reads: the block, stages, kernels and tiles."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opweave.core.block import Block, check_block
from opweave.core.graph import Buffer
from opweave.core.plan import PROFILING, Plan
from opweave.core.tiles import TiledGraph
from opweave.core.topology import Lane, Topology
from opweave.ir.sizes import Size, evaluator_of
from opweave.planners.block import plan_block
from opweave.runtime.cpu.lowered_program import LoweredProgram
from opweave.runtime.cpu.stages import encode_stages
from opweave.runtime.debug import debug_root

_GUARD_BYTES = 64


class PlanLowering:
    """Where sizes change, each buffer has room for the largest that it has been."""

    def __init__(
        self, program: LoweredProgram, tiled: TiledGraph, plan: Plan, kernels: Sequence[int], topology: Topology
    ) -> None:
        self._program, self._tiled, self._plan, self._topology = program, tiled, plan, topology
        self._ops = range(program.first, program.first + len(program.kernels))
        self._chosen = kernels[self._ops.start : self._ops.stop]
        self._has_block = plan.made_by != PROFILING
        sizes: list[Any] = [buffer.size_bytes for buffer in program.buffers.values()] if self._has_block else []
        self._rooms_bytes: dict[Size, int] = {size: size.value for size in sizes if type(size) is Size}
        self._sizes_at = evaluator_of(list(self._rooms_bytes)) if self._rooms_bytes else None
        self._lengths: tuple[int, ...] = ()
        self.lanes: list[Lane] = []  # By their numbers in the executor's timeline.

    def grows_for(self, lengths: tuple[int, ...]) -> bool:
        """If it does, its words have changed."""
        if self._sizes_at is None or lengths == self._lengths:
            return False
        pairs = zip(self._rooms_bytes.items(), self._sizes_at(*lengths), strict=True)
        grown = {size: size_bytes for (size, room_bytes), size_bytes in pairs if size_bytes > room_bytes}
        self._rooms_bytes, self._lengths = self._rooms_bytes | grown, lengths
        return bool(grown)

    def words(self) -> list[int]:
        guard_bytes = _GUARD_BYTES if debug_root() else 0
        buffers = self._buffers_with(guard_bytes) if self._has_block else {}
        block = Block(0, {}, ())
        if buffers:
            block = plan_block(self._plan, self._topology, buffers, self._program.placeable(self._chosen))
            check_block(self._tiled.graph, self._plan, self._topology, buffers, block)
        words = [block.size_bytes, guard_bytes, len(block.offsets)]
        for number, offset in block.offsets.items():
            words += (number, offset, buffers[number].size_bytes - guard_bytes)
        plan = replace(self._plan, holds=(*self._plan.holds, *block.holds))
        stages, self.lanes = encode_stages(self._tiled.graph, plan, self._topology, self._tiled.tasks_of(self._ops))
        return [*words, *stages, *self._chosen, *self._words_of_tiles()]

    def _words_of_tiles(self) -> list[int]:
        first, tiled = self._ops.start, self._tiled
        words, tasks = [len(tiled.tiling)], tiled.tasks_of(self._ops)
        for chain in tiled.tiling:
            words += (len(chain.ops), *(op - first for op in chain.ops), chain.tiles)
        words.append(len(tasks))
        for op, number, tile in tiled.tasks[tasks.start : tasks.stop]:
            words += (op - first, number, tile)
        return words

    def _buffers_with(self, guard_bytes: int) -> dict[int, Buffer]:
        def room_bytes(size: Size | int) -> int:
            return (self._rooms_bytes[size] if isinstance(size, Size) else size) + guard_bytes

        return {
            number: self._tiled.buffer(Buffer(room_bytes(own.size_bytes), own.producer, own.users, own.kept))
            for number, own in self._program.buffers.items()
        }

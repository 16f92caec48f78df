"""Runs a program's operators as a stream program says."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.places import name_place
from opweave.core.streams import Access, Command
from opweave.ir.evaluation import evaluate
from opweave.ir.program import Program, Ref, flat_view, view_of
from opweave.runtime.cuda.device import Gpu

Values = dict[int, torch.Tensor]  # By the program's buffer.
_GENERATOR = -1  # Drawing counts as a write to this.


class Interpreter:
    def __init__(self, program: Program) -> None:
        self.program, self._bases = program, program.bases()
        self._made = [ref.buffer for item in program.instructions for ref in item.results if ref]  # As in its graph.

    def accesses(self) -> tuple[list[Access], set[int]]:
        """For the checker; with the buffers that must not be freed."""
        inputs = [ref.buffer for ref in self.program.inputs]
        numbers = {buffer: number for number, buffer in enumerate([*self._made, *inputs, _GENERATOR])}
        accesses = []
        for item in self.program.instructions:
            writes = [*item.writes, *(ref.buffer for ref in item.results if ref), *[_GENERATOR] * item.ordered]
            reads = [ref.buffer for ref in item.operands()]
            accesses.append(Access(*(frozenset(numbers[buffer] for buffer in own) for own in (reads, writes))))
        return accesses, {numbers[ref.buffer] for ref in (*self.program.inputs, *self.program.outputs)}

    def given(self, inputs: Sequence[torch.Tensor]) -> Values:
        """Writing to these leaves the inputs' versions alone."""
        return {ref.buffer: tensor.data for ref, tensor in zip(self.program.inputs, inputs, strict=True)}

    def run(self, gpu: Gpu, commands: Sequence[Command], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        values, events = self.given(inputs), dict[int, Any]()
        with gpu.working():
            for kind, stream, target in commands:
                if kind == "launch":
                    gpu.submit(stream, partial(self.execute, target, values))
                elif kind == "free":
                    gpu.free(stream, partial(values.pop, self._made[target]))
                elif kind == "record":
                    events[target] = gpu.record(stream)
                else:
                    gpu.wait(stream, events[target])
        return [self._tensor(ref, values) for ref in self.program.outputs]

    def execute(self, number: int, values: Values) -> None:
        item = self.program.instructions[number]
        try:
            results = evaluate(item, lambda ref: self._tensor(ref, values))
        except Exception as error:
            name_place(error, item.place)
            raise
        values.update((ref.buffer, tensor) for ref, tensor in results.items())

    def describe(self, number: int) -> str:
        item = self.program.instructions[number]
        return f"{item.type} at {item.place}" if str(item.place) else item.type

    def _tensor(self, ref: Ref, values: Values) -> torch.Tensor:
        tensor, base = values[ref.buffer], self._bases[ref.buffer]
        return tensor if ref == base else view_of(flat_view(tensor, base), ref)

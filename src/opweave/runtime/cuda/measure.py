"""Times operators on the GPU, alone and beside a region of the main stream. The step's own tensors are not touched."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from opweave.core.graph import Graph
from opweave.core.streams import MAIN, SIDE
from opweave.ir.program import flat_view, view_of
from opweave.runtime.cuda.device import CaptureError, Gpu
from opweave.runtime.cuda.interpreter import Interpreter, Values

_REPEATS, _MOST_REPEATS, _OPS_OF_A_REGION = 4, 32, 32


class Measurements:
    """Operators of one signature share a time, and those of one type and like time a speed-up."""

    def __init__(self, gpu: Gpu, interpreter: Interpreter, graph: Graph, inputs: Sequence[torch.Tensor]) -> None:
        self._gpu, self._interpreter, self._graph = gpu, interpreter, graph
        self._examples: dict[str, tuple[int, Values]] = {}  # An operator, and its operands as they were before it.
        self._speedups: dict[object, float] = {}
        self._untimed: set[str] = set()
        self.without_graph: str | None = None  # Why one of the operators cannot be captured.
        self._collect(inputs)
        times_s = {}
        for signature, (op, _) in self._examples.items():
            times_s[signature] = graph.ops[op].estimate_s
            if signature in self._untimed:
                continue
            try:
                times_s[signature] = self._time_s([op] * _REPEATS, []) / _REPEATS
            except CaptureError as error:
                self._untimed.add(signature)
                self.without_graph = f"{interpreter.describe(op)}: {error}"
        self.seconds = [times_s[op.signature] for op in graph.ops]

    def _collect(self, inputs: Sequence[torch.Tensor]) -> None:
        program, values = self._interpreter.program, self._interpreter.given(inputs)
        bases, last_use = (
            program.bases(),
            {ref.buffer: op for op, item in enumerate(program.instructions) for ref in item.operands()},
        )

        def copies(buffers: Sequence[int]) -> Values:
            return {
                buffer: view_of(flat_view(values[buffer], bases[buffer]).clone(), bases[buffer]) for buffer in buffers
            }

        for op, item in enumerate(program.instructions):
            operands = {ref.buffer: values[ref.buffer] for ref in item.operands()}
            if (signature := self._graph.ops[op].signature) not in self._examples:
                self._examples[signature] = op, operands | copies(item.writes)
                # Efficient attention leaves its seed on the CPU, which a captured backward takes for a GPU's address.
                if any(tensor.device != self._gpu.device for tensor in operands.values()):
                    self._untimed.add(signature)
            values |= copies(item.writes)
            self._interpreter.execute(op, values)
            for buffer in operands:
                if last_use[buffer] == op:
                    del values[buffer]

    def _time_s(self, main: Sequence[int], side: Sequence[int]) -> float:
        gpu = self._gpu

        def again(op: int) -> None:
            example, operands = self._examples[self._graph.ops[op].signature]
            self._interpreter.execute(example, dict(operands))

        def work() -> None:
            with gpu.working():
                gpu.wait(SIDE, gpu.record(MAIN))
                for stream, ops in ((MAIN, main), (SIDE, side)):
                    for op in ops:
                        gpu.submit(stream, partial(again, op))
                gpu.wait(MAIN, gpu.record(SIDE))

        return gpu.time_s(work)

    def speedup(self, op: int, region: Sequence[int]) -> float:
        """The operator is repeated to last as long as a sample of the region."""
        own_s = max(self.seconds[op], 1e-9)
        if (key := (self._graph.ops[op].type, round(math.log(own_s, 4)), region[0])) not in self._speedups:
            self._speedups[key] = self._measured_speedup(op, own_s, list(filter(self._is_timed, region)))
        return self._speedups[key]

    def _is_timed(self, op: int) -> bool:
        return self._graph.ops[op].signature not in self._untimed

    def _measured_speedup(self, op: int, own_s: float, region: Sequence[int]) -> float:
        if not (region and self._is_timed(op)):
            return 1.0
        sample = region[:: math.ceil(len(region) / _OPS_OF_A_REGION)]
        region_s = sum(self.seconds[other] for other in sample)
        repeats = min(max(round(region_s / own_s), 1), _MOST_REPEATS)
        try:
            hidden_s = region_s + repeats * own_s - self._time_s(sample, [op] * repeats)
        except CaptureError:
            return 1.0
        return 2 / (2 - min(hidden_s / max(min(region_s, repeats * own_s), 1e-9), 1.0))

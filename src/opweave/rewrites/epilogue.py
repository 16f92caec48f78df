"""Clipping and updates, where they can follow the backward pass inside the program.

What may follow is decided here. How an update becomes operators is up to a lowering, of which each device has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opweave.capture.optimizers import OptimizerView, UpdateKind
from opweave.capture.places import CLIPPING
from opweave.capture.record.recording import Capture
from opweave.ir.program import Instruction, Place, Program, Ref

aten = torch.ops.aten


class UpdateBatch(NamedTuple):
    """Parameters that one operator updates."""

    kind: UpdateKind
    positions: tuple[int, ...]
    decays: bool = False  # For a lowering that must know beforehand whether weight decay is added to the gradient.


@dataclass(frozen=True)
class Epilogue:
    """Positions are among the program's inputs."""

    max_norm: float | None = None
    clipped: tuple[int, ...] = ()
    batches: tuple[UpdateBatch, ...] = ()
    table_rows: int = 0  # Of the table of settings, which is the first input that it adds.

    @cached_property
    def updated(self) -> list[int]:
        return [position for batch in self.batches for position in batch.positions]

    @cached_property
    def _hash(self) -> int:
        return hash((self.max_norm, self.clipped, self.batches))

    def __hash__(self) -> int:
        return self._hash  # It is looked up on every call.


class BoundEpilogue(NamedTuple):
    """An epilogue with what it needs for this call."""

    epilogue: Epilogue
    inputs: Sequence[torch.Tensor] = ()
    host_steps: Sequence[torch.Tensor] = ()  # Step counts that the program leaves to its caller.


NO_EPILOGUE = BoundEpilogue(Epilogue())


class Lowering(ABC):
    """For one capture."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    @abstractmethod
    def bind(self, targets: Sequence[torch.Tensor], view: OptimizerView, max_norm: float | None) -> BoundEpilogue:
        """`targets` are the tensors that get the capture's gradients."""

    @abstractmethod
    def _append_updates(self, program: Program, epilogue: Epilogue, gradients: dict[int, Ref]) -> None:
        """New inputs: the table of settings, then each parameter's state tensors."""

    def program_with(self, epilogue: Epilogue) -> Program:
        program = self._capture.program.copy()
        gradients = {position: parts[0] for position, parts in self._capture.gradients}
        if epilogue.max_norm is not None:
            _append_clipping(program, [gradients[position] for position in epilogue.clipped], epilogue.max_norm)
        if epilogue.batches:
            self._append_updates(program, epilogue, gradients)
        return program

    def _clipping_and_parameters(
        self, targets: Sequence[torch.Tensor], view: OptimizerView, max_norm: float | None
    ) -> tuple[Epilogue, dict[int, torch.Tensor]]:
        """The epilogue without updates; and by position, the parameters whose updates may follow it."""
        members, dense = {}, {}
        for (position, parts), target in zip(self._capture.gradients, targets, strict=True):
            if id(target) in view.members:
                members[position] = target
                if len(parts) == 1:
                    dense[position] = target
        if max_norm is None:
            return Epilogue(), dense
        dtypes = {target.dtype for target in members.values()}
        if len(dense) < len(members) or dtypes not in ({torch.float32}, {torch.float64}):
            return Epilogue(), {}  # PyTorch has to clip, and no update may come before that.
        return Epilogue(max_norm, tuple(members)), dense


def _append_clipping(program: Program, gradients: Sequence[Ref], max_norm: float) -> None:
    """The arithmetic of `clip_grad_norm_`. The norm becomes the last output."""
    dtype, place = gradients[0].dtype, Place(source=CLIPPING)

    def compute(op: Any, *args: Any, sizes: tuple[int, ...] = ()) -> Ref:
        result = program.new_buffer(dtype, sizes)
        program.instructions.append(Instruction(op, args, (result,), (), "weight_grad", place))
        return result

    norms = [compute(aten.linalg_vector_norm.default, gradient, 2.0, None, False, None) for gradient in gradients]
    stacked = compute(aten.stack.default, norms, 0, sizes=(len(norms),))
    total = compute(aten.linalg_vector_norm.default, stacked, 2.0, None, False, None)
    inverse = compute(aten.reciprocal.default, compute(aten.add.Tensor, total, 1e-6, 1))
    factor = compute(aten.clamp.default, compute(aten.mul.Tensor, inverse, max_norm), None, 1.0)
    for gradient in gradients:
        scale = Instruction(aten.mul_.Tensor, (gradient, factor), (None,), (gradient.buffer,), "weight_grad", place)
        program.instructions.append(scale)
    program.outputs.append(total)

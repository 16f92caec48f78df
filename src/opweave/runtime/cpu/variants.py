"""The variants of a program and the kernels of their operators, as far as the self-check trusts them."""

import contextlib
from collections.abc import Collection, Sequence

import torch

from opweave.capture.dependencies import graph_of, with_gate
from opweave.core.tiles import RowOp
from opweave.ir.program import Program
from opweave.machine.collector import collector_paused
from opweave.machine.heap import release_malloc_memory
from opweave.rewrites.recomputation import Recomputation, ordinary_peak_bytes
from opweave.rewrites.selfcheck.dry_run import DryRunError
from opweave.rewrites.variants import REWRITES, REWRITES_OF_A_REGION, Variant
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import in_recycled_memory
from opweave.runtime.cpu.rows import row_ops_of
from opweave.runtime.errors import preparing

MEMORY_FACTOR = 1.25
_CALLS_BEFORE_LATE_CHECK = 16


class TrustedVariants:
    """Its lists are by variant: eager's own program first, and then the rewritten one, if there is any."""

    def __init__(
        self,
        program: Program,
        context: StepContext,
        operands: Sequence[torch.Tensor] | None,
        gate_backward: bool,
    ) -> None:
        """`operands` are the inputs for the self-check, which may raise `DryRunError`; None puts the check off."""
        self._check, self._gate_backward = context.self_check, gate_backward
        rewrites = REWRITES_OF_A_REGION if gate_backward else REWRITES
        self._allowed: Collection[str] = () if torch.are_deterministic_algorithms_enabled() else rewrites
        self._calls, self._is_checked = 0, False
        self._row_ops: dict[int, dict[int, RowOp]] = {}
        # Between the passes of a region, its caller may change what a recomputation would read.
        self._limit_bytes = None if gate_backward else context.settings.memory_limit_bytes
        self._program, least_bytes = self._fitted(program)
        context.recomputes |= self._program is not program
        self._prepare(operands)
        needed_bytes = self.graphs[0].ordinary_peak_bytes
        context.check_memory_limit(needed_bytes, least_bytes)
        room_bytes = context.settings.memory_limit_bytes or MEMORY_FACTOR * needed_bytes
        if any(graph.ordinary_peak_bytes > room_bytes for graph in self.graphs[1:]):
            self._allowed = ()
            self._prepare(operands)

    def _fitted(self, program: Program) -> tuple[Program, int | None]:
        """With the recomputation that the limit calls for. If none is enough, also the least limit that would do."""
        if self._limit_bytes is None or ordinary_peak_bytes(program) <= self._limit_bytes:
            return program, None
        fitting, least_bytes = Recomputation(program).within(self._limit_bytes)
        return (fitting, None) if fitting else (program, least_bytes)

    @property
    def are_checked_for_good(self) -> bool:
        return self._is_checked or self._calls > _CALLS_BEFORE_LATE_CHECK

    def need_no_check(self) -> bool:
        """Ask once for each call. A check that was put off, or met only zeros or NaN, is made if the program recurs."""
        self._calls += 1
        return self._are_trusted() and not self._check_is_due()

    @preparing()
    def still_hold_on(self, operands: Sequence[torch.Tensor]) -> bool:
        if self._check_is_due():
            with collector_paused(), contextlib.suppress(DryRunError):  # The step itself is about to raise that error.
                self._rewritten(operands)
        return self._are_trusted()

    def _are_trusted(self) -> bool:
        """False once the self-check has rejected something more, which these may be using."""
        return self._rejections == len(self._check.findings.rejected)

    def _check_is_due(self) -> bool:
        return self._calls == _CALLS_BEFORE_LATE_CHECK and not self._is_checked

    def _prepare(self, operands: Sequence[torch.Tensor] | None) -> None:
        variants = [Variant(self._program, (), {})]
        if (rewritten := self._rewritten(operands)).rewrites:
            variants.append(rewritten)
        self._rejections = len(self._check.findings.rejected)
        self.rewrites = [variant.rewrites for variant in variants]
        self.programs = [
            with_gate(self._program),
            *(with_gate(self._fitted(other.program)[0]) for other in variants[1:]),
        ]
        self.kernels = [list(map(self._check.kernels_for, program.instructions)) for program in self.programs]
        self.graphs = [
            graph_of(program.as_now(), list(map(len, kernels)), self._gate_backward)
            for program, kernels in zip(self.programs, self.kernels, strict=True)
        ]

    def row_ops(self, variant: int) -> dict[int, RowOp]:
        if variant not in self._row_ops:
            self._row_ops[variant] = row_ops_of(self.programs[variant], self.graphs[variant], self.kernels[variant])
        return self._row_ops[variant]

    def _rewritten(self, operands: Sequence[torch.Tensor] | None) -> Variant:
        if operands is None or torch.are_deterministic_algorithms_enabled():  # That mode runs eager's own kernels.
            return self._check.variant_of(self._program, self._allowed)
        release_malloc_memory()  # An eager call has just filled the heap.
        with in_recycled_memory():
            variant, self._is_checked = self._check.verify(self._program, self._allowed, operands)
        release_malloc_memory()
        return variant

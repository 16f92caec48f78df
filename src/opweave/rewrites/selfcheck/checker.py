"""Decides which rewrites and kernels a step may use, and keeps what the comparisons showed.

Each distinct claim is tested once, on the operands that it has in a dry run of eager's program, so one operator's
rounding never reaches the next. A rewrite or kernel that fails once is not used again by this step, for any shape.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.ir.program import Instruction, Program
from opweave.reports.self_check import Findings
from opweave.rewrites.kernels import kernels_for
from opweave.rewrites.selfcheck.claims import Claim, claims_of, has_same_effects
from opweave.rewrites.selfcheck.comparison import Comparison, Outcome
from opweave.rewrites.selfcheck.dataflow import Dataflow
from opweave.rewrites.selfcheck.dry_run import DryRun
from opweave.rewrites.selfcheck.verdicts import verdicts_on
from opweave.rewrites.variants import REWRITES, Variant, rewritten

_MOST_REMEMBERED = 1 << 16


class _WrongRewriteError(Exception):
    def __init__(self, where: str, difference: float | None = None) -> None:
        super().__init__(where)
        self.where, self.difference = where, difference


class SelfCheck:
    def __init__(self) -> None:
        self.findings = Findings()
        self._passed: set[int] = set()  # The hashes of claims' signatures.

    def kernels_for(self, instruction: Instruction) -> list[Any]:
        own, *others = kernels_for(instruction)
        return [own, *(kernel for kernel in others if _name_of(kernel) not in self.findings.rejected)]

    def variant_of(self, program: Program, rewrites: Collection[str]) -> Variant:
        return rewritten(program, [name for name in rewrites if name not in self.findings.rejected])

    def verify(
        self, program: Program, rewrites: Collection[str], inputs: Sequence[torch.Tensor]
    ) -> tuple[Variant, bool]:
        """The variant with those rewrites that pass; and whether these inputs put every claim to the test.

        Raises `DryRunError` if eager's own program fails on them.
        """
        eager, variant = Dataflow(program.as_now()), self.variant_of(program, rewrites)
        try:
            return variant, self._test(eager, variant, inputs)
        except _WrongRewriteError:
            trusted: list[str] = []
            for name in [name for name in REWRITES if name in rewrites]:  # Add them one by one, to find which.
                try:
                    self._test(eager, self.variant_of(program, [*trusted, name]), inputs)
                    trusted.append(name)
                except _WrongRewriteError as error:
                    self.findings.reject(name, error.where, error.difference)
            variant = self.variant_of(program, trusted)
            return variant, self._test(eager, variant, inputs)

    def _test(self, eager: Dataflow, variant: Variant, inputs: Sequence[torch.Tensor]) -> bool:
        try:
            ours = Dataflow(variant.program.as_now(), eager)
        except KeyError:
            raise _WrongRewriteError("an operand that nothing computes") from None
        if not has_same_effects(eager, ours):
            raise _WrongRewriteError("what the step returns, writes or draws")
        if len(self._passed) > _MOST_REMEMBERED:
            self._passed.clear()
        by_signature: dict[int, list[Claim]] = {}
        for claim in claims_of(eager, ours, self.kernels_for):
            if claim.signature not in self._passed:
                by_signature.setdefault(claim.signature, []).append(claim)
        # The last of its kind gets a turn too, in case the first has only zeros to work on.
        claims = [claim for same in by_signature.values() for claim in dict.fromkeys([same[0], same[-1]])]
        with _as_in_the_executor():
            dry_run = DryRun(eager, inputs)
            for claim in dry_run.in_turn(claims):
                if claim.signature not in self._passed:
                    self._test_claim(claim, dry_run, eager, variant)
        return self._passed.issuperset(by_signature)

    def _test_claim(self, claim: Claim, dry_run: DryRun, eager: Dataflow, variant: Variant) -> None:
        instruction, is_tested = claim.operation.instruction, True
        where = f"{instruction.type} at {instruction.place}" if str(instruction.place) else instruction.type
        for kernel, found in verdicts_on(claim, dry_run, eager):
            if found.outcome is Outcome.WRONG and kernel is None:
                raise _WrongRewriteError(_with_error(where, found), found.difference)
            name = _name_of(kernel) if kernel else variant.changed_by.get(instruction.origin, variant.rewrites[0])
            if found.outcome is Outcome.WRONG:
                self.findings.reject(name, _with_error(where, found), found.difference)
            elif found.outcome is Outcome.UNTESTED:
                is_tested = False
            else:
                self.findings.accept(name, where, found.difference or 0.0, found.outcome is Outcome.SENSITIVE)
        if is_tested:
            self._passed.add(claim.signature)


def _name_of(kernel: Any) -> str:
    return f"{kernel._opname} kernel"


def _with_error(where: str, found: Comparison) -> str:
    return f"{where}, where it raised {found.error}" if found.error else where


@contextmanager
def _as_in_the_executor() -> Iterator[None]:
    """Gradient mode is on because the LSTM kernel returns its workspace only then; no operand needs a gradient."""
    with private_draws(), torch.autocast("cpu", enabled=False), torch.enable_grad():
        yield

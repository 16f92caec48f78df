"""Decides which rewrites and kernels a step may use, and keeps what the comparisons showed.

Each distinct claim is tested once for a machine. It gets the operands that it has in a dry run of eager's program, so
one operator's rounding never reaches the next. A rewrite or kernel that fails is not used by this step, for any shape.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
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
from opweave.rewrites.selfcheck.passed_claims import Finding, PassedClaims
from opweave.rewrites.selfcheck.verdicts import verdicts_on
from opweave.rewrites.stored_variants import stored_or_rewritten
from opweave.rewrites.variants import REWRITES, Variant


class _WrongRewriteError(Exception):
    def __init__(self, where: str, difference: float | None = None) -> None:
        super().__init__(where)
        self.where, self.difference = where, difference


class SelfCheck:
    def __init__(self, build_name: Callable[[], str]) -> None:
        self.findings = Findings()
        self._passed = PassedClaims(build_name)

    def kernels_for(self, instruction: Instruction) -> list[Any]:
        own, *others = kernels_for(instruction)
        return [own, *(kernel for kernel in others if _name_of(kernel) not in self.findings.rejected)]

    def variant_of(self, program: Program, rewrites: Collection[str]) -> Variant:
        return stored_or_rewritten(program, [name for name in rewrites if name not in self.findings.rejected])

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
        by_signature: dict[str, list[Claim]] = {}
        passed = self._passed.in_this_step
        for claim in claims_of(eager, ours, self.kernels_for):
            if claim.signature in passed:
                continue
            if (findings := self._passed.found_earlier(claim.signature)) is None:
                by_signature.setdefault(claim.signature, []).append(claim)
            else:
                self._accept(claim, variant, findings)
                passed.add(claim.signature)
        # The last of its kind gets a turn too, in case the first has only zeros to work on.
        claims = [claim for same in by_signature.values() for claim in dict.fromkeys([same[0], same[-1]])]
        with _as_in_the_executor():
            dry_run = DryRun(eager, inputs)
            for claim in dry_run.in_turn(claims):
                if claim.signature not in passed:
                    self._test_claim(claim, dry_run, eager, variant)
        is_complete = passed.issuperset(by_signature)
        self._passed.save()
        return is_complete

    def _test_claim(self, claim: Claim, dry_run: DryRun, eager: Dataflow, variant: Variant) -> None:
        findings: list[Finding] = []
        is_tested = is_right = True
        for kernel, found in verdicts_on(claim, dry_run, eager):
            if found.outcome is Outcome.WRONG and kernel is None:
                raise _WrongRewriteError(_with_error(_place_of(claim), found), found.difference)
            if found.outcome is Outcome.WRONG:
                is_right = False
                self.findings.reject(_name_of(kernel), _with_error(_place_of(claim), found), found.difference)
            elif found.outcome is Outcome.UNTESTED and claim.own_needs:  # A constant can never show more.
                is_tested = False
            else:
                is_sensitive = found.outcome is Outcome.SENSITIVE
                findings.append((kernel and _name_of(kernel), found.difference or 0.0, is_sensitive))
        self._accept(claim, variant, findings)
        if is_tested and is_right:
            self._passed.add(claim.signature, findings)
        elif is_tested:  # A later run must find the wrong kernel too.
            self._passed.in_this_step.add(claim.signature)

    def _accept(self, claim: Claim, variant: Variant, findings: list[Finding]) -> None:
        for kernel, difference, is_sensitive in findings:
            name = kernel or variant.changed_by.get(claim.operation.instruction.origin, variant.rewrites[0])
            self.findings.accept(name, _place_of(claim), difference, is_sensitive)


def _place_of(claim: Claim) -> str:
    instruction = claim.operation.instruction
    return f"{instruction.type} at {instruction.place}" if str(instruction.place) else instruction.type


def _name_of(kernel: Any) -> str:
    return f"{kernel._opname} kernel"


def _with_error(where: str, found: Comparison) -> str:
    return f"{where}, where it raised {found.error}" if found.error else where


@contextmanager
def _as_in_the_executor() -> Iterator[None]:
    """Gradient mode is on because the LSTM kernel returns its workspace only then; no operand needs a gradient."""
    with private_draws(), torch.autocast("cpu", enabled=False), torch.enable_grad():
        yield

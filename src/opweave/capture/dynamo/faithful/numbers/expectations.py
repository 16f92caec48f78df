"""The guard on a trace's numbers: every step of their arithmetic must turn out as it did while it was traced."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._dynamo.guards import _get_closure_vars, install_guard

from opweave.capture.dynamo.faithful.numbers.terms import Applied, Term, calculation_of


class _UnexpectedError(Exception):
    """Dynamo takes an exception in a guard for a failure."""


def expect(tx: Any, probe: Callable[..., Any], operands: tuple[Term, ...], outcome: Any) -> None:
    """Guards that `probe(*operands) == outcome`. They are checked in the order of tracing, up to the first failure."""
    checks: list[Term] = vars(tx.output).setdefault("_opweave_expectations", [])
    check = Applied(partial(_check, probe, outcome), operands)
    if not checks:
        _, origins = calculation_of([check])
        install_guard(origins[0].make_guard(partial(guard_numbers, checks)))
    checks.append(check)


def _check(probe: Callable[..., Any], outcome: Any, *operands: Any) -> bool:
    if probe(*operands) != outcome:
        raise _UnexpectedError(f"it needs a constant where it has a number that changes, now {operands[0]!r}")
    return True


def guard_numbers(checks: list[Term], builder: Any, _: Any) -> None:
    """Dynamo calls this when the trace is over."""
    calculate, origins = calculation_of(checks)
    code = f"numbers_are_as_traced({', '.join(origin.name for origin in origins)})"
    names = {**_get_closure_vars(), "numbers_are_as_traced": calculate}
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars=names)

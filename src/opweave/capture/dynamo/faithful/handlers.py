"""Finds the code that would run if the instruction that Dynamo is tracing raised. A graph holds none of it."""

import builtins
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch

from opweave.capture.places import is_own_code, users_line

_OPERATORS_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError, torch.linalg.LinAlgError)


def has_handler(tx: Any) -> bool:
    """A library's `finally` and `with` do not count: they undo changes that a failed graph has not made either."""
    while tx is not None:
        file = tx.f_code.co_filename
        kinds = {_kind_of(tx, start) for start in _handlers(tx)} if users_line([(file, 0)]) else set()
        cleans_up = "finally" in kinds or ("with" in kinds and tx.active_generic_context_managers)
        if "except" in kinds or (cleans_up and is_own_code(file)):
            return True
        tx = tx.parent
    return False


def is_inside_try(tx: Any) -> bool:
    """Whether one of the user's frames would catch an exception from the current instruction."""
    while tx is not None:
        if users_line([(tx.f_code.co_filename, 0)]) and any(_catches(tx, start) for start in _handlers(tx)):
            return True
        tx = tx.parent
    return False


def _catches(tx: Any, start: Any) -> bool:
    """`with` and `finally` have handlers too, which raise the exception again."""
    if start.opname != "PUSH_EXC_INFO":
        return False
    names = [instruction.opname for instruction in tx.instructions[tx.indexof[start] + 1 :]]
    is_bare_except = names[0] == "POP_TOP"
    decisive = next((name for name in names if name in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE")), None)
    return is_bare_except or decisive == "CHECK_EXC_MATCH"


def _handlers(tx: Any) -> Iterator[Any]:
    """The first instruction of each, from the innermost out."""
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        yield entry.target
        entry = entry.target.exn_tab_entry


def _kind_of(tx: Any, start: Any) -> str | None:
    """None if it would let an operator's error pass."""
    if start.opname != "PUSH_EXC_INFO":
        return None
    clause = tx.instructions[tx.indexof[start] + 1 :]
    if clause[0].opname == "WITH_EXCEPT_START":
        return "with"
    if clause[0].opname == "POP_TOP":
        return "except"
    if not _is_clause(clause):
        return "finally"
    while _is_clause(clause):
        test = list(takewhile(lambda item: not item.opname.startswith("CHECK_E"), clause))
        if any(_may_match(item.argval) for item in test if item.opname.startswith("LOAD")):
            return "except"
        jump = next(item for item in clause[len(test) :] if item.target is not None)
        clause = tx.instructions[tx.indexof[jump.target] :]
    return None if clause[0].opname == "RERAISE" else "except"


def _is_clause(instructions: list[Any]) -> bool:
    """Whether they begin by naming exceptions."""
    naming = ("LOAD", "BUILD_TUPLE", "EXTENDED_ARG", "NOP")
    return next(item for item in instructions if not item.opname.startswith(naming)).opname.startswith("CHECK_E")  # type: ignore[no-any-return]


def _may_match(name: Any) -> bool:
    kind = getattr(builtins, str(name), None)
    return not isinstance(kind, type) or any(issubclass(error, kind) for error in _OPERATORS_ERRORS)

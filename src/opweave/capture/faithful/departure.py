"""What the overrides of Dynamo's tracing share. `tx` is Dynamo's interpreter of one frame."""

from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.variables import UserFunctionVariable, VariableTracker

from opweave.capture.places import users_line


class DepartureError(Exception):
    """A graph cannot hold this call with eager's meaning. `traced` is Dynamo's result, if it has made the call."""

    def __init__(self, reason: str, traced: VariableTracker | None = None) -> None:
        super().__init__(reason)
        self.traced = traced


def inline(tx: Any, function: Callable[..., Any], *args: VariableTracker) -> Any:
    return tx.inline_user_function_return(UserFunctionVariable(function), list(args), {})  # type: ignore[arg-type]


def is_inside_try(tx: Any) -> bool:
    """Whether one of the user's frames would catch an exception from the current instruction."""
    while tx is not None:
        if users_line([(tx.f_code.co_filename, 0)]) and any(_catches(tx, start) for start in _handlers(tx)):
            return True
        tx = tx.parent
    return False


def _handlers(tx: Any) -> Iterator[Any]:
    """The first instruction of each, from the innermost out."""
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        yield entry.target
        entry = entry.target.exn_tab_entry


def _catches(tx: Any, start: Any) -> bool:
    """`with` and `finally` have handlers too, which raise the exception again."""
    if start.opname != "PUSH_EXC_INFO":
        return False
    names = [instruction.opname for instruction in tx.instructions[tx.indexof[start] + 1 :]]
    is_bare_except = names[0] == "POP_TOP"
    decisive = next((name for name in names if name in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START", "RERAISE")), None)
    return is_bare_except or decisive == "CHECK_EXC_MATCH"

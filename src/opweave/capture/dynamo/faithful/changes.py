"""Notes the changes that traced code makes to Python's objects. Dynamo makes them only after the graph has run."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, ListVariable, SymNodeVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.lists import DequeVariable

from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.places import is_own_code, users_line

Notes = TypeVar("Notes")


@dataclass
class Changes:
    """So far in one trace, to objects from before the call."""

    in_all: int = 0
    to_lists: int = 0
    lasting: int = 0  # Without a library's own bookkeeping: the user's changes, and counters.
    to_settings: int = 0  # Those of the lasting ones that are not to lists.


def notes_on(output: Any, kind: type[Notes]) -> Notes:
    """Kept on Dynamo's graph under construction, so that they begin again when the trace does."""
    notes = vars(output).setdefault("_opweave_notes", {})
    if kind not in notes:
        notes[kind] = kind()
    return notes[kind]  # type: ignore[no-any-return]


def _note(item: Any, is_number: bool) -> None:
    if not isinstance(item.mutation_type, AttributeMutationExisting | ValueMutationExisting):
        return
    output = InstructionTranslator.current_tx().output
    changes = notes_on(output, Changes)
    is_list = isinstance(item, ListVariable | DequeVariable)
    changes.in_all += 1
    changes.to_lists += is_list
    if is_number or _is_in_own_code(output.current_tx):
        changes.lasting += 1
        changes.to_settings += not is_list


def _is_in_own_code(tx: Any) -> bool:
    """An assignment to a module's attribute goes through PyTorch's code, which is passed over. Its hooks are not."""
    while tx.parent and not users_line([(tx.f_code.co_filename, 0)]):
        if tx.f_code.co_name in ("__call__", "forward"):
            return False
        tx = tx.parent
    return is_own_code(tx.f_code.co_filename)


def _store_attribute(original: Any, effects: Any, item: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    _note(item, _is_number(value))
    return original(effects, item, name, value, *args, **kwargs)


def _is_number(value: Any) -> bool:
    """Reading a value that the trace has only passed on would put a guard on it."""
    is_plain = value.is_realized() and isinstance(value.unwrap(), ConstantVariable | SymNodeVariable)
    return is_plain and value.python_type() in (int, float)


def _change_value(original: Any, effects: Any, item: Any) -> Any:
    _note(item, is_number=False)
    return original(effects, item)


OVERRIDES: tuple[Override, ...] = (
    (SideEffects, "store_attr", _store_attribute),
    (SideEffects, "mutation", _change_value),
)

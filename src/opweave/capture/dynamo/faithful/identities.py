"""Guards that two objects stay two, once the user's code has found that they are: by `is`, `in` or a table.

Dynamo guards only that two names for one object stay one. So a graph for `block is last` would serve the last block.
"""

import importlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstDictVariable, ListVariable, TensorVariable, UserDefinedObjectVariable, builtin

from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.dynamo.faithful.objects import can_be_guarded, guard_distinct
from opweave.capture.places import users_line

_WITH_IDENTITY = (UserDefinedObjectVariable, TensorVariable, ListVariable, ConstDictVariable)
CAN_WATCH_IDENTITIES = hasattr(builtin, "vt_identity_compare")  # From torch 2.13 on.


@dataclass
class Compared:
    """Of one trace: the variables whose identities have mattered, by their type."""

    by_type: dict[type, dict[Any, None]] = field(default_factory=lambda: defaultdict(dict))

    def names(self) -> list[str]:
        return [variable.source.name for variables in self.by_type.values() for variable in variables]


def _note(*variables: Any) -> None:
    """torch's own code compares modules only to visit each once."""
    tx = InstructionTranslator.current_tx().output.current_tx
    while tx.parent and "polyfills" in tx.f_code.co_filename:
        tx = tx.parent
    if not users_line([(tx.f_code.co_filename, 0)]):
        return
    for variable in variables:
        notes_on(tx.output, Compared).by_type[variable.python_type()][variable] = None


def _is_guardable(variable: Any) -> bool:
    return isinstance(variable, _WITH_IDENTITY) and can_be_guarded(variable.source)


def _compare(original: Any, left: Any, right: Any) -> Any:
    pair = left.realize(), right.realize()
    if all(map(_is_guardable, pair)) and pair[0].python_type() is pair[1].python_type():
        _note(*pair)
    return original(left, right)


def _hash(original: Any, key: Any, variable: Any) -> None:
    original(key, variable)
    hashed = variable.realize() if variable.is_realized() or hasattr(variable.peek_value(), "__dict__") else None
    hashed = getattr(hashed, "referent_vt", hashed)
    if hashed is not None and _is_guardable(hashed.realize()):
        _note(hashed.realize())


def _write_changes_back(original: Any, *args: Any, **kwargs: Any) -> Any:
    tx = InstructionTranslator.current_tx()
    for variables in notes_on(tx.output, Compared).by_type.values():
        if len(variables) > 1:
            guard_distinct(tx, variables)
    return original(*args, **kwargs)


def _overrides() -> tuple[Override, ...]:
    if not CAN_WATCH_IDENTITIES:
        return ()
    protocol, hashable = (
        importlib.import_module(f"torch._dynamo.variables.{name}") for name in ("object_protocol", "hashable")
    )
    return (
        (builtin, "vt_identity_compare", _compare),
        (protocol, "vt_identity_compare", _compare),
        (hashable.HashableTracker, "__init__", _hash),
        (SideEffects, "codegen_update_mutated", _write_changes_back),
    )


OVERRIDES = _overrides()

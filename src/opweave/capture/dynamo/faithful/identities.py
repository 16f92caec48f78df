"""Guards that two objects stay two, once the user's code has found that they are: by `is`, `in` or a table.

Dynamo guards only that two names for one object stay one. So a graph for `block is last` would serve the last block.
"""

import importlib
import operator
import pkgutil
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstDictVariable, ListVariable, TensorVariable, UserDefinedObjectVariable, builtin

from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Args, Kwargs, Override
from opweave.capture.dynamo.faithful.objects import can_be_guarded, guard_distinct
from opweave.capture.places import users_line

_WITH_IDENTITY = (UserDefinedObjectVariable, TensorVariable, ListVariable, ConstDictVariable)
_COMPARISONS = (operator.is_, operator.is_not, operator.eq, operator.ne)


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


def _note_pair(left: Any, right: Any) -> None:
    pair = left.realize(), right.realize()
    if all(map(_is_guardable, pair)) and pair[0].python_type() is pair[1].python_type():
        _note(*pair)


def _compare(original: Any, left: Any, right: Any) -> Any:
    _note_pair(left, right)
    return original(left, right)


def _call_builtin(original: Any, function: Any, tx: Any, args: Args, kwargs: Kwargs) -> Any:
    if function.fn in _COMPARISONS and len(args) == 2:
        compares_elements = function.fn in (operator.eq, operator.ne) and args[0].is_tensor()
        if not compares_elements:
            _note_pair(*args)
    return original(function, tx, args, kwargs)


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


def _on_comparing() -> tuple[Override, ...]:
    if torch.__version__ < "2.13":
        return ((builtin.BuiltinVariable, "call_function", _call_builtin),)
    protocol = importlib.import_module("torch._dynamo.variables.object_protocol")
    return (builtin, "vt_identity_compare", _compare), (protocol, "vt_identity_compare", _compare)


_KEY_CLASS = "dicts:ConstDictVariable._HashableTracker" if torch.__version__ < "2.12" else "hashable:HashableTracker"
OVERRIDES = (
    *_on_comparing(),
    (pkgutil.resolve_name(f"torch._dynamo.variables.{_KEY_CLASS}"), "__init__", _hash),
    (SideEffects, "codegen_update_mutated", _write_changes_back),
)

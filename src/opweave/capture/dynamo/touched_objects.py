"""The Python objects that a trace has looked into, and those among them that Dynamo's bytecode will change."""

from typing import Any, NamedTuple

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from opweave.capture.dynamo.faithful.logs import EndSource, LogVariable
from opweave.capture.places import dotted_name


class Touched(NamedTuple):
    value: Any
    name: str
    is_changed: bool  # Otherwise than by appending to it.
    source: Any  # Dynamo's way to it, if that can be followed.


def touched_objects() -> list[Touched]:
    """Call this from a backend. They are those of the call that is being traced."""
    effects, found = InstructionTranslator.current_tx().output.side_effects, {}
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is None or not isinstance(
            variable.mutation_type, AttributeMutationExisting | ValueMutationExisting
        ):
            continue
        if type(variable.source) is EndSource:
            continue
        is_changed = type(variable) is not LogVariable and effects.is_modified(variable)
        path = _path_of(variable.source)
        source = variable.source if path.startswith(("L[", "G[")) else None
        found[id(value)] = Touched(value, dotted_name(path) or type(value).__name__, is_changed, source)
    # Before torch 2.13, an object's `__dict__` may be tracked too, and miss the changes made through the object.
    tables = {id(getattr(item.value, "__dict__", None)) for item in found.values() if item.is_changed}
    return [item for key, item in found.items() if item.is_changed or key not in tables]


def _path_of(source: Any) -> str:
    try:
        return str(getattr(source, "name", ""))
    except NotImplementedError:  # As for a closure's cell.
        return ""

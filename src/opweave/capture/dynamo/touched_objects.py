"""The Python objects that a trace has looked into, and those among them that Dynamo's bytecode will change."""

from typing import Any, NamedTuple

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from opweave.capture.dynamo.faithful.logs import LogVariable
from opweave.capture.places import dotted_name


class Touched(NamedTuple):
    value: Any
    name: str
    is_changed: bool


def touched_objects() -> list[Touched]:
    """Call this from a backend. They are those of the call that is being traced."""
    effects, found = InstructionTranslator.current_tx().output.side_effects, {}
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is None or not isinstance(
            variable.mutation_type, AttributeMutationExisting | ValueMutationExisting
        ):
            continue
        is_changed = type(variable) is LogVariable or effects.is_modified(variable)
        found[id(value)] = Touched(value, _name_of(variable.source) or type(value).__name__, is_changed)
    return list(found.values())


def _name_of(source: Any) -> str:
    try:
        return dotted_name(getattr(source, "name", ""))
    except NotImplementedError:  # As for a closure's cell.
        return ""

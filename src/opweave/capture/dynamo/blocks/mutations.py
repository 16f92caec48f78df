"""Follows a trace's changes to Python's objects, which no guard describes, and what each block gets to see.

A block may change what it has made itself. It may also set an attribute and restore it, as a context variable does.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, MutationType, ValueMutationExisting

from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.departure import Override
from opweave.capture.dynamo.faithful.numbers.terms import identity_of

_BIRTH = "_opweave_birth"
_clock = count()


@dataclass
class Watch:
    began: int
    is_pure: bool = True  # It has changed no older object, except for attributes that `Mutations.state` shows.
    seen: set[Any] = field(default_factory=set)  # The sources of all that has been on its stack.

    def has_made(self, variable: Any) -> bool:
        return bool(getattr(variable.mutation_type, _BIRTH, -1) > self.began)


@dataclass
class Mutations:
    """Of one trace."""

    changed: dict[Any, None] = field(default_factory=dict)  # The variables of objects from before the trace.
    counts: Counter[Any] = field(default_factory=Counter)  # Of the changes to each container.
    watches: list[Watch] = field(default_factory=list)

    @contextmanager
    def watching(self) -> Iterator[Watch]:
        self.watches.append(Watch(next(_clock)))
        try:
            yield self.watches[-1]
        finally:
            self.note_seen(self.watches.pop().seen)

    def note_seen(self, sources: Iterable[Any]) -> None:
        if self.watches:
            self.watches[-1].seen.update(sources)

    def note(self, variable: Any, is_attribute: bool) -> None:
        self.counts[variable] += not is_attribute
        if isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            self.changed[variable] = None
            return
        for watch in self.watches:
            watch.is_pure &= watch.has_made(variable)

    def state(self, effects: Any) -> Hashable:
        """Of all that a block could find changed without being given it."""
        found: list[Hashable] = []
        seen: dict[int, Any] = {}

        def describe(variable: Any) -> None:
            attributes = effects.store_attr_mutations.get(variable, {})
            found.append((_identity(variable), self.counts[variable], *attributes))
            for value in attributes.values():
                found.append(_identity(value))
                VariableTracker.visit(describe_if_changed, value, seen)

        def describe_if_changed(variable: Any) -> None:
            if variable in self.counts:
                describe(variable)

        VariableTracker.visit(describe_if_changed, list(self.changed), seen)
        return tuple(found)


def _identity(variable: Any) -> Hashable:
    return identity_of(variable.value) if type(variable) is ConstantVariable else variable


def _current() -> Mutations:
    return notes_on(InstructionTranslator.current_tx().output, Mutations)


def _note_birth(original: Any, mutation_type: Any, *args: Any, **kwargs: Any) -> None:
    original(mutation_type, *args, **kwargs)
    setattr(mutation_type, _BIRTH, next(_clock))


def _store_attribute(original: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    _current().note(variable.realize(), is_attribute=True)
    return original(effects, variable, *args, **kwargs)


def _change_value(original: Any, effects: Any, variable: Any) -> Any:
    _current().note(variable.realize(), is_attribute=False)
    return original(effects, variable)


def _push(original: Any, tx: Any, variable: Any) -> None:
    if watches := notes_on(tx.output, Mutations).watches:
        own = vars(variable) if variable is not None else {}
        if (source := own.get("source")) is not None:
            watches[-1].seen.add(source)
        elif type(items := own.get("items")) is list:
            watches[-1].seen.update(filter(None, (vars(item).get("source") for item in items)))
    original(tx, variable)


OVERRIDES: tuple[Override, ...] = (
    (InstructionTranslatorBase, "push", _push),
    (MutationType, "__init__", _note_birth),
    (SideEffects, "store_attr", _store_attribute),
    (SideEffects, "mutation", _change_value),
)

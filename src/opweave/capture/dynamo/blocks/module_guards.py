"""The guards on one module and all that it holds, and the same guards on another module."""

import dataclasses
import traceback
from collections.abc import Callable, Collection
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, Source

from opweave.capture.dynamo.attribute_guards import subject_of
from opweave.capture.dynamo.blocks.reach import OtherNames, is_under, objects_seen
from opweave.capture.dynamo.blocks.values import UnrepeatableError
from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.faithful.identities import Compared
from opweave.capture.dynamo.faithful.numbers.entry import ChangingNumbers
from opweave.capture.dynamo.faithful.objects import is_users_source
from opweave.capture.dynamo.stored.guard_facts import BY_IDENTITY, BY_VALUE, Scope

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def _identity(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value), *map(_identity, value)
    return repr(value) if type(value) in _PLAIN else id(value)


# By the kind of guard: what it looks at. It is given the guarded value, and the guard's keywords.
_FACTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*BY_VALUE, *BY_IDENTITY], lambda value, **_: _identity(value)),
    **dict.fromkeys(["DICT_CONTAINS", "DICT_NOT_CONTAINS"], lambda value, key, **_: key in value),
    **dict.fromkeys(["SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"], lambda value: (type(value), len(value))),
    **dict.fromkeys(["DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"], lambda value: (type(value), _identity(list(value)))),
    "CLOSURE_MATCH": lambda value: id(getattr(value, "__code__", value)),
    "TYPE_MATCH": type,
    "HASATTR": lambda value, attr: hasattr(value, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda value, attr: attr in getattr(value, "__dict__", ()),
    "NOT_NONE_MATCH": lambda value, **_: value is None,
}


class ModuleGuards:
    def __init__(self, tx: Any, module: Source, seen: Collection[Source]) -> None:
        """`seen` is what its traced call has had in its hands. Raises `UnrepeatableError`."""
        self._name, scope = module.name, _scope_of(tx)
        self._checks: list[tuple[Guard, Any]] = []
        self.tensors: dict[Source, torch.Tensor] = {}
        for guard in tx.output.guards:
            if is_under(guard.name, self._name):
                self._add(guard, scope)
        self._add_those_under_other_names(tx, scope)
        self._parts = {source: value for source, value in scope.found.items() if is_under(source.name, self._name)}
        self._seen_objects = objects_seen(seen, self._name, _scope_of(tx))
        self.seen_outside = [source for source in seen if not is_under(_name_of(source), self._name)]
        # Python checks these on each call, in a guard that cannot be moved.
        checked = *notes_on(tx.output, ChangingNumbers), *notes_on(tx.output, Compared).names()
        if any(is_under(name, self._name) for name in checked):
            raise UnrepeatableError
        self._ordered = [source for source in tx.output.guard_on_key_order if self._name in source.name]
        if _are_changed(tx, scope, self._name):
            raise UnrepeatableError

    def _add_those_under_other_names(self, tx: Any, scope: Scope) -> None:
        """A weight that Dynamo first met in its optimizer has the guards on its attributes there."""
        for own, tensor in list(self.tensors.items()):
            first = getattr(tx.output.side_effects.id_to_variable.get(id(tensor)), "source", None)
            if first is None or is_under(first.name, self._name):
                continue
            renaming = MovedGuards(first.name, own)
            for guard in [guard for guard in tx.output.guards if first.name in guard.name]:
                if is_on_an_attribute(guard, first):
                    self._add(Guard(renaming.source_for(guard.originating_source), guard.create_fn), scope)

    def _add(self, guard: Guard, scope: Scope) -> None:
        kind = guard.create_fn_name()
        source, keywords = subject_of(kind, guard.originating_source, guard.create_fn)
        value = scope.value_at(source)
        if isinstance(value, np.generic | np.ndarray):  # Only its type has a guard of its own.
            raise UnrepeatableError
        if kind in ("TENSOR_MATCH", "DUPLICATE_INPUT") and isinstance(value, torch.Tensor):
            self.tensors[source] = value  # Dynamo guards the other module's when it takes them in.
        elif kind == "DUPLICATE_INPUT":
            self._checks.append((guard, None))
        elif kind in _FACTS:
            self._checks.append((guard, _FACTS[kind](value, **keywords)))
        else:
            raise UnrepeatableError

    def moved_to(self, tx: Any, module: Source) -> "MovedGuards | None":
        """None unless they hold there."""
        moved, scope = MovedGuards(self._name, module), _scope_of(tx)
        try:
            if not all(moved.check(guard, fact, scope) for guard, fact in self._checks):
                return None
            moved.tensors = {own: scope.value_at(moved.source_for(own)) for own in self.tensors}
        except Exception:  # As for Dynamo, a guard whose source leads nowhere has failed.
            return None
        moved.ordered = list(map(moved.source_for, self._ordered))
        is_alike = all(type(moved.tensors[own]) is type(tensor) for own, tensor in self.tensors.items())
        if not is_alike or _are_changed(tx, scope, module.name):
            return None
        return None if self._may_be_told_apart(tx, moved, scope, module.name) else moved

    def _may_be_told_apart(self, tx: Any, moved: "MovedGuards", scope: Scope, other_name: str) -> bool:
        pairs = ((own, scope.found.get(moved.source_for(source), own)) for source, own in self._parts.items())
        differing = [(own, other) for own, other in pairs if own is not other and _has_identity(own)]
        if any(id(value) in self._seen_objects for pair in differing for value in pair):
            return True
        names = notes_on(tx.output, OtherNames)
        sides = zip(zip(*differing, strict=True), (self._name, other_name), strict=False)
        return any(names.has_one_outside(tx, _scope_of(tx), values, name) for values, name in sides)


class MovedGuards:
    def __init__(self, old_name: str, module: Source) -> None:
        self._old_name, self._module = old_name, module
        self._sources: dict[Source, Source] = {}
        self._guards: list[Guard] = []
        self.ordered: list[Source] = []  # Dictionaries whose order matters.
        self.tensors: dict[Source, torch.Tensor] = {}  # By the first module's source.

    def source_for(self, source: Source) -> Source:
        if (found := self._sources.get(source)) is None:
            found = self._sources[source] = self._replaced_in(source)
        return found

    def _replaced_in(self, source: Any) -> Source:
        if source.name == self._old_name:
            return self._module
        parts = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        moved = {name: self.source_for(part) for name, part in parts.items() if isinstance(part, Source)}
        return dataclasses.replace(source, **moved) if moved and self._old_name in source.name else source  # type: ignore[no-any-return]

    def check(self, guard: Guard, fact: Any, scope: Scope) -> bool:
        kind, source, create = guard.create_fn_name(), self.source_for(guard.originating_source), guard.create_fn
        subject, keywords = subject_of(kind, source, create)
        if "source_b" in keywords:
            other = self.source_for(keywords["source_b"])
            create, holds = (
                partial(GuardBuilder.DUPLICATE_INPUT, source_b=other),
                scope.value_at(source) is scope.value_at(other),
            )
            if other.name == source.name:
                return True
        else:
            holds = _FACTS[kind](scope.value_at(subject), **keywords) == fact
        self._guards.append(Guard(source, create, user_stack=traceback.StackSummary()))
        return holds

    def install(self, tx: Any) -> None:
        for guard in self._guards:
            tx.output.guards.add(guard, collect_debug_stack=False)
        tx.output.guard_on_key_order.update(self.ordered)


def is_on_an_attribute(guard: Guard, tensor: Source) -> bool:
    return guard.name != tensor.name or guard.create_fn_name() not in ("TENSOR_MATCH", "DUPLICATE_INPUT", "TYPE_MATCH")


def _has_identity(value: Any) -> bool:
    return type(value) not in (*_PLAIN, tuple, MethodType)


def _name_of(source: Source) -> str:
    try:
        return source.name
    except NotImplementedError:  # As for a cell.
        return ""


def _scope_of(tx: Any) -> Scope:
    return Scope(tx.output.local_scope, tx.output.global_scope)


def _are_changed(tx: Any, scope: Scope, module_name: str) -> bool:
    """Whether the trace has changed a part of the module, or an object that may be that part in a later call."""
    effects = tx.output.side_effects
    variables = effects.id_to_variable
    changed = {id(item): type(item) for item in effects.keepalive if _is_changed(variables.get(id(item)), effects)}
    kinds = set(changed.values())
    return bool(changed) and any(
        id(value) in changed or (type(value) in kinds and is_users_source(source))
        for source, value in scope.found.items()
        if module_name in source.name
    )


def _is_changed(variable: Any, effects: Any) -> bool:
    return variable is not None and variable.source is not None and effects.is_modified(variable)

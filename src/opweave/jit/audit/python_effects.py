"""Notes what a call does to Python's objects, and takes that back, so that the user's own function does it once."""

import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Mapping, Sequence
from types import CellType
from typing import Any

import torch

from opweave.capture.dynamo.touched_objects import Touched
from opweave.jit.audit.sketches import Undone, difference_between, outline_of

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)
_ABSENT = object()
_ITEMS, _CONTENTS = "[...]", "cell_contents"


class _Snapshot:
    """One level deep. What lies deeper is an object of its own."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._base: Any = next((kind for kind in _CONTAINERS if isinstance(value, kind)), None)
        self.attributes = _attributes_of(value)
        self.items: list[Any] = []
        if self._base:
            self.items = list(self._base.items(value) if isinstance(value, dict) else self._base.__iter__(value))

    def _own_items(self) -> list[Any]:
        """A warning leaves a note among the globals of the code that caused it."""
        if not isinstance(self._value, dict):
            return self.items
        return [(key, item) for key, item in self.items if type(key) is not str or key != "__warningregistry__"]

    def has_other_items(self, other: "_Snapshot") -> bool:
        own, its = self._own_items(), other._own_items()
        if isinstance(self._value, dict):
            own, its = ([part for pair in items for part in pair] for items in (own, its))
        return list(map(id, own)) != list(map(id, its))

    def part(self, name: str) -> Any:
        if name != _ITEMS:
            return self.attributes.get(name, _ABSENT)
        return dict(self._own_items()) if isinstance(self._value, dict) else self._base(self.items)

    def changes_since(self, before: "_Snapshot") -> list[str]:
        names = dict.fromkeys([*before.attributes, *self.attributes])
        changed = [name for name in names if self.part(name) is not before.part(name)]
        return [*changed, _ITEMS] if self.has_other_items(before) else changed

    def restore(self) -> None:
        value, now = self._value, _Snapshot(self._value)
        for name in now.changes_since(self):
            if name == _ITEMS:
                self._restore_items()
            elif isinstance(value, CellType):
                setattr(value, name, self.attributes[name]) if self.attributes else delattr(value, name)
            elif name in self.attributes:
                vars(value)[name] = self.attributes[name]
            else:
                del vars(value)[name]

    def _restore_items(self) -> None:
        self._base.clear(self._value)
        if isinstance(self._value, dict):
            for key, item in self.items:
                self._base.__setitem__(self._value, key, item)
        else:
            (set.update if self._base is set else self._base.extend)(self._value, self.items)


def _attributes_of(value: Any) -> dict[str, Any]:
    if not isinstance(value, CellType):
        return dict(object.__getattribute__(value, "__dict__")) if _has_dictionary(value) else {}
    try:
        return {_CONTENTS: value.cell_contents}
    except ValueError:  # Its variable has no value yet.
        return {}


def _has_dictionary(value: Any) -> bool:
    return bool(type(value).__dictoffset__) and not isinstance(value, type)


def can_be_taken_back(touched: Sequence[Touched]) -> bool:
    def is_plain(value: Any) -> bool:
        has_slots = any(vars(kind).get("__slots__") for kind in type(value).__mro__)
        has_known_parts = isinstance(value, (CellType, *_CONTAINERS)) or _has_dictionary(value)
        return has_known_parts and not (has_slots or isinstance(value, torch.Tensor))

    return all(is_plain(item.value) for item in touched if item.is_changed)


class ObjectsBefore:
    """For a run of the user's own function that is to leave no trace."""

    def __init__(self, touched: Sequence[Touched]) -> None:
        objects = [item for item in touched if not isinstance(item.value, torch.Tensor)]
        self._snapshots = [(item, _Snapshot(item.value)) for item in objects]

    def restore(self, appended: Mapping[int, list[type]], even_unforeseen_changes: bool) -> None:
        """`appended` has the types of what the trace adds to each list. Any other change may be another thread's."""
        for item, snapshot in self._snapshots:
            kinds = appended.get(id(item.value))
            if item.is_changed or even_unforeseen_changes or (kinds and type(item.value) is not list):
                snapshot.restore()
            elif kinds:
                _remove_appended(item.value, len(snapshot.items), kinds)


def _remove_appended(log: list[Any], start: int, kinds: Sequence[type]) -> None:
    for kind in kinds:
        if (at := next((at for at in range(start, len(log)) if type(log[at]) is kind), None)) is not None:
            del log[at]


class PythonEffects:
    """Make it just before the captured call changes the objects."""

    def __init__(self, touched: Sequence[Touched], names: Collection[str]) -> None:
        """`names` are the attributes that the traced code mentions. Another thread may change any others."""
        touched = [item for item in touched if item.is_changed or not isinstance(item.value, torch.Tensor)]
        self._touched, self._names = sorted(touched, key=lambda item: item.is_changed), names
        self._before = [_Snapshot(item.value) for item in self._touched]
        self._captured: list[dict[str, Any]] = []  # For each object, the outlines of its new parts.

    def take_back(self, undone: Undone) -> None:
        changed = [_Snapshot(item.value) if item.is_changed else None for item in self._touched]
        for item, before, after in zip(self._touched, self._before, changed, strict=True):
            parts = {name: after.part(name) for name in after.changes_since(before)} if after else {}
            if id(item.value) in undone.appended:
                parts[_ITEMS] = item.value
            self._captured.append({name: outline_of(part, undone) for name, part in parts.items()})
        for before, after in zip(self._before, changed, strict=True):
            if after:
                before.restore()

    def difference(self, tolerance: float, is_complete: bool) -> str | None:
        """After the user's own code has run. Unless the dry call `is_complete`, that may have changed more."""
        has_other_threads = threading.active_count() > 1
        for item, before, captured in zip(self._touched, self._before, self._captured, strict=True):
            after = _Snapshot(item.value)
            by_eager = [name for name in after.changes_since(before) if not _is_bookkeeping(item.value, name)]
            if has_other_threads:
                by_eager = [name for name in by_eager if name in self._names or name in (_ITEMS, _CONTENTS)]
            for name in dict.fromkeys([*captured, *by_eager] if is_complete else captured):
                own = captured[name] if name in captured else outline_of(before.part(name))
                if name == _ITEMS and has_other_threads and len(after.items) > own.length > len(before.items):
                    continue  # Another thread has appended too.
                shown = item.name if name in (_ITEMS, _CONTENTS) else f"{item.name}.{name}"
                if found := difference_between(own, outline_of(after.part(name)), tolerance, shown):
                    return found
        return None


def _is_bookkeeping(owner: Any, name: str) -> bool:
    """Libraries keep private caches that they skip while they are traced."""
    return name.startswith("_") and not isinstance(owner, CellType)

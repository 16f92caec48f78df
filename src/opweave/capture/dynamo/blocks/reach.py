"""Finds out whether a block could tell one module from another by identity, as with `self is last` or `table[self]`.

No guard records that two objects differ. But to compare its own parts with others, a block must get hold of those. So
a module is not copied if the block has seen one of its parts, or if a part also has a name elsewhere.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch._guards import Source

from opweave.capture.dynamo.stored.guard_facts import Scope

_THROUGH_AN_OPTIMIZER = "param_groups"  # Dynamo may know a weight by that name, whichever way the block came to it.


def is_under(name: str, root: str) -> bool:
    """Of two sources' names."""
    _, found, rest = name.partition(root)
    return bool(found) and not (rest[:1].isalnum() or rest[:1] == "_")


def objects_seen(sources: Iterable[Source], own_name: str, scope: Scope) -> set[int]:
    """The ids of what those outside the module lead to, and of the items in it."""
    found: set[int] = set()
    for source in sources:
        try:
            name = source.name
            if is_under(name, own_name) or _THROUGH_AN_OPTIMIZER in name:
                continue
            value = scope.value_at(source)
        except Exception:  # Dynamo makes some sources up, as for a cell.
            continue
        found.update(map(id, _with_items(value)))
    return found


def _with_items(value: Any, depth: int = 2) -> Iterator[Any]:
    yield value
    if isinstance(value, torch.nn.Module) and depth == 2:
        yield from value._modules.values()
    elif depth and isinstance(value, list | tuple | set | frozenset | dict):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _with_items(item, depth - 1)


class OtherNames:
    """Of one trace: the names of each object that Dynamo has met in two ways."""

    def __init__(self) -> None:
        self._names: dict[int, set[str]] = {}
        self._guards_read = 0

    def has_one_outside(self, tx: Any, scope: Scope, values: Iterable[Any], own_name: str) -> bool:
        for guard in list(islice(tx.output.guards, self._guards_read, None)):
            if other := getattr(guard.create_fn, "keywords", {}).get("source_b"):
                self._names.setdefault(id(scope.value_at(other)), set()).update((guard.name, other.name))
        self._guards_read = len(tx.output.guards)
        variables = tx.output.side_effects.id_to_variable
        for value in values:
            first = getattr(variables.get(id(value)), "source", None)
            names = {*self._names.get(id(value), ()), *([first.name] if first else ())}
            if not all(is_under(name, own_name) or _THROUGH_AN_OPTIMIZER in name for name in names):
                return True
        return False

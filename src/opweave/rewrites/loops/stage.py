"""One walk over a domain. Most operators are one stage; a mean is two."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from opweave.ir.program import Ref
from opweave.rewrites.loops.terms import Term

NewBuffer = Callable[[torch.dtype, tuple[int, ...]], Ref]


class Store(NamedTuple):
    access: Ref
    term: Term
    is_total: bool = False  # The terms of all places that reach an element are added up.
    is_of_rows: bool = False  # A total that takes one term from each row.


@dataclass(frozen=True, eq=False)
class Stage:
    count: int
    stores: list[Store]
    row_size: int | None = None  # Set if its terms depend on where rows end.
    error: str = ""  # Set if it checks an index.
    private: list[Ref] = field(default_factory=list)  # New buffers that only later stages of the operator read.

    @cached_property
    def loads(self) -> list[Term]:
        seen: dict[Term, None] = {}
        waiting = [store.term for store in self.stores]
        while waiting:
            if (term := waiting.pop()) not in seen:
                seen[term] = None
                waiting += term.operands
        return [term for term in seen if term.operation == "load"]

    @property
    def accesses(self) -> list[Ref]:
        return [*(term.detail for term in self.loads), *(store.access for store in self.stores)]


def stores_of(access: Callable[..., Ref], *pairs: tuple[Any, Term], is_total: bool = False) -> list[Store]:
    """Of the results that the operator has made."""
    return [Store(access(ref), term, is_total) for ref, term in pairs if ref]

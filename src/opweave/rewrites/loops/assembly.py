"""Makes a chain's stages the steps of one loop. Equal steps are computed once, and unused ones not at all."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opweave.ir.loops import TYPES, LoopArguments, Step, Walk, code_of
from opweave.ir.program import Ref
from opweave.rewrites.loops.accesses import repeated, strides_in
from opweave.rewrites.loops.stage import Stage
from opweave.rewrites.loops.terms import Term

# Any other number comes with the call, so that layers which differ in a setting share their code.
_LITERALS = frozenset(map(repr, (0, 1, 0.0, 1.0, -1.0, 2.0, 0.5, -0.5)))


class _Node(NamedTuple):
    operation: str
    type: str
    operands: tuple[int, ...]
    detail: Any  # An access; or a number's text, since 0.0 equals -0.0.


class Assembly:
    def __init__(self, nest: list[int]) -> None:
        self._nest = nest
        self._nodes: dict[_Node, int] = {}
        self._numbers: dict[str, Any] = {}  # By their text.
        self._stores: dict[Ref, _Node] = {}  # The latest to each access.
        self._error = ""

    def add(self, stage: Stage, row_size: int | None) -> None:
        """With `row_size`, the stage visits one place for each row."""
        known: dict[Term, int] = {}

        def node_of(term: Term) -> int:
            if term not in known:
                operands, detail = tuple(map(node_of, term.operands)), term.detail
                if term.operation == "load":
                    detail = repeated(detail, row_size or 1)
                elif term.operation == "number":
                    detail = repr(term.detail)
                    self._numbers[detail] = term.detail
                stored = self._stores.get(detail) if term.operation == "load" else None
                node = _Node(term.operation, term.type, operands, detail)
                known[term] = stored.operands[0] if stored else self._nodes.setdefault(node, len(self._nodes))
            return known[term]

        stores = {}
        for store in stage.stores:
            access, kind = repeated(store.access, row_size or 1), TYPES[store.access.dtype]
            if store.is_total:
                operation = "row_total" if store.is_of_rows or row_size else "total"
                stores[access] = _Node(operation, kind, (node_of(store.term),), access)
            else:
                stores[access] = _Node("store", kind, (node_of(store.term.to(kind)),), access)
        self._stores |= stores
        self._error = self._error or stage.error

    def loop(self, made: Sequence[int], is_needed: Callable[[int], bool]) -> tuple[LoopArguments, list[int]] | None:
        """Also the buffers of its results: those of the `made` ones that are needed. None if it does nothing."""
        written = [access for access in self._stores if access.buffer not in made]
        results = [access for access in self._stores if access.buffer in made and is_needed(access.buffer)]
        nodes = self._live([self._stores[access] for access in (*written, *results)])
        if not nodes:
            return None
        read = list(dict.fromkeys(node.detail for node in nodes if node.operation == "load"))
        numbers = [node for node in nodes if node.operation == "number" and node.detail not in _LITERALS]
        integers, floats = ([node.detail for node in numbers if node.type == kind] for kind in ("i64", "f64"))
        strides = [strides_in(self._nest, access) for access in (*read, *written, *results)]

        def step_of(node: _Node) -> Step:
            operation, details = node.operation, []
            if type(node.detail) is Ref:
                is_load = operation == "load"
                slot = read.index(node.detail) if is_load else len(read) + [*written, *results].index(node.detail)
                details = [slot, _walk_of(strides[slot]).value]
            elif node.detail in _LITERALS:
                operation, details = "literal", [node.detail]
            elif operation == "number":
                details = [[*integers, *floats].index(node.detail)]
            return Step(operation, node.type, node.operands, tuple(map(str, details)))

        arguments = LoopArguments(
            read,
            written,
            code_of(list(map(step_of, nodes))),
            self._nest,
            [stride for of_size in zip(*strides, strict=True) for stride in of_size],
            [self._numbers[text] for text in integers],
            [self._numbers[text] for text in floats],
            self._error,
        )
        return arguments, [access.buffer for access in results]

    def _live(self, stores: list[_Node]) -> list[_Node]:
        """What they and the checks need, numbered anew, and then themselves."""
        nodes = list(self._nodes)
        live = {operand for store in stores for operand in store.operands}
        for number in reversed(range(len(nodes))):
            if number in live or nodes[number].operation == "check":
                live.update([number, *nodes[number].operands])
        places = {number: place for place, number in enumerate(sorted(live))}
        kept = [*(nodes[number] for number in places), *stores]
        return [node._replace(operands=tuple(places[operand] for operand in node.operands)) for node in kept]


def _walk_of(strides: list[int]) -> Walk:
    if strides[-1] != 0:
        return Walk.DENSE if strides[-1] == 1 else Walk.STRIDED
    return Walk.ROW if any(stride != 0 for stride in strides) else Walk.ONCE

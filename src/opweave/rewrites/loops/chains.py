"""Join stages into chains, each of which becomes one pass over memory.

A stage joins the open chains whose results or operands it reads, if it visits the same places in the same order, or one
place for each of their rows. A chain stays open until anything else needs one of its results or overwrites one of its
operands, and runs where its last member stood.
O(operators). Greedy: it never computes a value twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opweave.capture.rejections import leaves_a_trace, may_reject
from opweave.ir.program import Instruction, Ref
from opweave.rewrites.loops.accesses import borders_of, exact_ratio, nest_of, repeated, same_or_apart, value_now
from opweave.rewrites.loops.stage import Stage

_MOST_MEMBERS, _MOST_TENSORS = 32, 24
_WIDE_ROW, _FEWEST_ROWS, _SMALL_COUNT = 16, 64, 1024


class Item(NamedTuple):
    """A stage of an instruction, or the whole of one that has none."""

    number: int
    instruction: Instruction
    stage: Stage | None


class Member(NamedTuple):
    item: int
    row_size: int | None = None  # Set if it visits one place for each row.


@dataclass(frozen=True, eq=False)
class Chain:
    members: list[Member]
    count: int
    row_size: int | None
    part: tuple[str, str]  # Nothing joins across the parts that a step may be cut into.
    read: frozenset[Ref]
    changed: frozenset[Ref]
    scattered: frozenset[int]  # The buffers of tables and totals, whose elements belong to no one place.
    borders: frozenset[int]
    checks: bool

    @classmethod
    def of(cls, position: int, item: Item) -> "Chain":
        stage, instruction = item.stage, item.instruction
        assert stage is not None
        tables = [term.detail.buffer for term in stage.loads if term.operands]
        phase, unit = instruction.phase, instruction.place.unit
        return cls(
            [Member(position)],
            stage.count,
            stage.row_size,
            ("input_grad" if phase == "weight_grad" and not unit else phase, unit),
            frozenset(term.detail for term in stage.loads),
            frozenset(store.access for store in stage.stores),
            frozenset([*tables, *(store.access.buffer for store in stage.stores if store.is_total)]),
            frozenset({stage.count}.union(*map(borders_of, stage.accesses))),
            bool(stage.error),
        )

    @property
    def nest(self) -> list[int] | None:
        return nest_of(set(self.borders), self.row_size)

    def for_each_row(self, size: int) -> "Chain":
        read, changed = (frozenset(repeated(access, size) for access in own) for own in (self.read, self.changed))
        members, borders = (
            [Member(own.item, size) for own in self.members],
            frozenset(size * own for own in self.borders),
        )
        return replace(
            self, members=members, count=self.count * size, row_size=size, read=read, changed=changed, borders=borders
        )


def chains_of(items: Sequence[Item], given: set[int]) -> list[Chain]:
    """`given` are the buffers of the program's inputs."""
    chains: dict[Chain, None] = {}
    open_on: dict[int, dict[Chain, None]] = {}  # By the buffers that they touch.
    exposed: dict[Chain, None] = {}  # The open ones that check an index or write to an input.

    def close(chain: Chain) -> None:
        exposed.pop(chain, None)
        for ref in chain.read | chain.changed:
            open_on[ref.buffer].pop(chain, None)

    for position, item in enumerate(items):
        instruction, own = item.instruction, Chain.of(position, item) if item.stage else None
        rejects = own.checks if own else may_reject(instruction)
        leaves_one = leaves_a_trace(instruction, given)
        for chain in list(exposed):  # An error must find the writes and draws that eager has made by then.
            if rejects or (leaves_one and chain.checks):
                close(chain)
        touched = {ref.buffer for ref in (own.read | own.changed if own else instruction.operands())}
        written = set(instruction.writes)
        nearby = sorted({chain for buffer in touched for chain in open_on.get(buffer, ())}, key=_first_item)
        for chain in nearby:
            if any(ref.buffer in touched for ref in chain.changed) or any(ref.buffer in written for ref in chain.read):
                close(chain)
                if own and (joined := _joined(chain, own, given)):
                    del chains[chain]
                    own = joined
        for chain in nearby:
            is_open = chain in open_on[next(iter(chain.changed)).buffer]
            if own and is_open and _share_a_read(chain, own) and (joined := _joined(chain, own, given)):
                close(chain)
                del chains[chain]
                own = joined
        if own:
            chains[own] = None
            for ref in own.read | own.changed:
                open_on.setdefault(ref.buffer, {})[own] = None
            if own.checks or _writes_to(own, given):
                exposed[own] = None
    return list(chains)


def _first_item(chain: Chain) -> int:
    return chain.members[0].item


def _share_a_read(a: Chain, b: Chain) -> bool:
    """Of a whole tensor, so that one pass would save memory traffic."""
    return a.count == b.count and any(0 not in ref.strides for ref in a.read & b.read)


def _writes_to(chain: Chain, buffers: set[int]) -> bool:
    return any(ref.buffer in buffers for ref in chain.changed)


def _joined(a: Chain, b: Chain, given: set[int]) -> Chain | None:
    if a.part != b.part or len(a.members) + len(b.members) > _MOST_MEMBERS or (a.checks and b.checks):
        return None
    widths = [value_now(nest[-1]) for nest in (a.nest, b.nest) if nest]
    if a.count != b.count:
        small, large = sorted((a, b), key=lambda chain: value_now(chain.count))
        if (size := _row_size_between(small, large)) is None:
            return None
        a, b, widths = small.for_each_row(size), large, [value_now((large.nest or [1])[-1])]
    if (a.row_size and b.row_size and a.row_size != b.row_size) or _may_collide(a, b) or _may_collide(b, a):
        return None
    both = Chain(
        sorted(a.members + b.members, key=lambda member: member.item),
        a.count,
        a.row_size or b.row_size,
        a.part,
        a.read | b.read,
        a.changed | b.changed,
        a.scattered | b.scattered,
        a.borders | b.borders,
        a.checks or b.checks,
    )
    if (nest := both.nest) is None or len(both.read - both.changed) > _MOST_TENSORS:
        return None
    wastes_lanes = value_now(nest[-1]) < min(_WIDE_ROW, max(widths)) and value_now(both.count) > _SMALL_COUNT
    return None if wastes_lanes or (both.checks and _writes_to(both, given)) else both


def _row_size_between(small: Chain, large: Chain) -> int | None:
    """If the small one can run once for each row of the large one. Threads then share only whole rows."""
    size = None if small.row_size else exact_ratio(large.count, small.count)
    is_worth_it = large.row_size or value_now(small.count) >= _FEWEST_ROWS
    return size if is_worth_it else None


def _may_collide(writer: Chain, other: Chain) -> bool:
    """Unless each place touches only elements of its own, the order of places matters."""
    touched, scattered = other.read | other.changed, writer.scattered | other.scattered
    return any(
        own.buffer in scattered or not same_or_apart(own, ref)
        for own in writer.changed
        for ref in touched
        if ref.buffer == own.buffer
    )

"""A timeline with all that is needed to draw it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from opweave.core.graph import Graph, Op, Phase
from opweave.core.timeline import Timeline

_TASK_PHASES: dict[str, Phase] = {"backward": "input_grad", "update": "update"}
_TASK_TYPES = {
    **dict.fromkeys(
        ("pull", "push", "all-reduce", "reduce-scatter", "all-gather", "pack", "send", "receive"), "collective"
    ),
    **dict.fromkeys(("call", "load", "turn", "end", "further calls"), "host"),
}
_KINDS = {"collective": "transfer", "host": "other"}
_WORKER = re.compile(r"worker (\d+)")


class Sending(NamedTuple):
    row: int  # Counted from the first row for links.
    name: str
    size_bytes: float
    start_s: float
    end_s: float


class Picture(NamedTuple):
    graph: Graph
    timeline: Timeline
    rows: Sequence[str]  # The names of the cores, streams, ranks or devices that its lanes count.

    def folded(self, paces: Sequence[float]) -> "Picture":
        """Of the workers that have one pace, only the first is drawn. `paces` are by the number in their rows."""
        if not paces:
            return self
        alike, names = Counter(paces), {}
        for row, name in enumerate(self.rows):
            worker = int(match[1]) if (match := _WORKER.search(name)) else None
            if worker is None or alike[paces[worker]] == 1:
                names[row] = name
            elif paces.index(paces[worker]) == worker:
                names[row] = f"{name} (x{alike[paces[worker]]})"
        graph, timeline, _ = self
        places = {row: place for place, row in enumerate(names)}
        kept = [op for op, (row,) in enumerate(timeline.lanes) if row in places]
        start_s, end_s = ([times[op] for op in kept] for times in (timeline.start_s, timeline.end_s))
        lanes = [(places[timeline.lanes[op][0]],) for op in kept]
        return Picture(Graph(tuple(graph.ops[op] for op in kept)), Timeline(start_s, end_s, lanes), [*names.values()])

    def links(self) -> tuple[list[str], list[Sending]]:
        """The rows for transfers, and the transfers. A sender has as many rows as it has transfers at once."""
        names: list[str] = []
        sendings: list[Sending] = []
        by_sender: dict[int, list[tuple[float, float, int, int, float]]] = {}
        columns = (column.tolist() for column in self.timeline.transfers or ())
        for producer, sender, receiver, size_bytes, start_s, end_s in zip(*columns, strict=True):
            if end_s > start_s:
                by_sender.setdefault(sender, []).append((start_s, end_s, producer, receiver, size_bytes))
        for sender, entries in sorted(by_sender.items()):
            entries.sort()
            rows = list(rows_without_overlap(entry[:2] for entry in entries))
            for row, (start_s, end_s, producer, receiver, size_bytes) in zip(rows, entries, strict=True):
                name = f"{self.graph.ops[producer].name} to {self.rows[receiver]}"
                sendings.append(Sending(len(names) + row, name, size_bytes, start_s, end_s))
            names += [f"sent by {self.rows[sender]}"] * (max(rows) + 1)
        return names, sendings


def op_of_task(name: str, after: tuple[int, ...] = ()) -> Op:
    """In a simulation of several ranks, an operator stands for a task such as "backward" or "push"."""
    return Op(name, type=_TASK_TYPES.get(name, ""), phase=_TASK_PHASES.get(name, "forward"), after=after)


def kind_of(op: Op, has_phase: bool = True) -> str:
    """What gives it its colour: its phase, "transfer", or "other" for time outside the model's known phases."""
    return _KINDS.get(op.type or "", op.phase if has_phase else "other")


def rows_without_overlap(spans: Iterable[tuple[float, float]]) -> Iterator[int]:
    """The lowest free row for each (start, end). They come by start."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for start_s, end_s in spans:
        while busy and busy[0][0] <= start_s:
            heappush(free, heappop(busy)[1])
        row = heappop(free) if free else len(busy)
        heappush(busy, (end_s, row))
        yield row

"""A graph's nodes with their edges spelt out, and put in order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opweave.core.errors import OpweaveError
from opweave.core.ordering import CycleError, depth_first_order
from opweave.formats.tensorflow.tensors import RESOURCE

Output = tuple[str, int]  # A node's name, and which of its outputs.

VARIABLES = frozenset({"Variable", "VariableV2", "AutoReloadVariable", "VarHandleOp"})
CONSTANTS = frozenset({"Const", "HostConst"})
SWITCHES = frozenset({"Switch", "RefSwitch"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
# These hand on their first input as it is.
FORWARDERS = frozenset(
    {"Identity", "RefIdentity", "StopGradient", "PreventGradient", "Enter", "RefEnter", "Exit", "RefExit"}
    | SWITCHES
    | NEXT_ITERATIONS
)
_PORT = re.compile(r"(.*):([0-9]{1,9})")


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(slots=True, eq=False)
class TfNode:
    name: str
    op: str
    attrs: Any  # A map from name to AttrValue.
    device: str = ""
    prefix: str = ""  # The start of `name` that names the calls it was inlined through.
    inputs: list[Output] = field(default_factory=list)
    after: list[str] = field(default_factory=list)

    @property
    def local_name(self) -> str:
        return self.name[len(self.prefix) :]

    @property
    def is_variable_handle(self) -> bool:
        """The graph of a `tf.function` receives its variables' handles as arguments."""
        key = {"Placeholder": "dtype", "_Arg": "T"}.get(self.op)
        return self.op == "VarHandleOp" or (key is not None and key in self.attrs and self.attrs[key].type == RESOURCE)

    @property
    def is_variable(self) -> bool:
        return self.op in VARIABLES or self.is_variable_handle

    def predecessors(self) -> list[str]:
        return [name for name, _ in self.inputs] + self.after

    def number(self, key: str, default: int = 0) -> int:
        return int(self.attrs[key].i) if key in self.attrs else default

    def numbers(self, key: str) -> list[int]:
        return list(self.attrs[key].list.i) if key in self.attrs else []

    def flag(self, *keys: str) -> bool:
        return any(key in self.attrs and self.attrs[key].b for key in keys)

    def text(self, key: str) -> str:
        return str(self.attrs[key].s.decode(errors="replace")) if key in self.attrs else ""


def parse_output(text: str) -> Output:
    match = _PORT.fullmatch(text)
    return (match[1], int(match[2])) if match else (text, 0)


def node_from(name: str, op: str, attrs: Any, device: str, edges: Sequence[str]) -> TfNode:
    """`edges` are as TensorFlow writes a node's inputs: `name`, `name:port`, or `^name` for a control edge."""
    inputs = [parse_output(text) for text in edges if not text.startswith("^")]
    after = [text[1:] for text in edges if text.startswith("^")]
    return TfNode(name, op, attrs, device, inputs=inputs, after=after)


def in_order(nodes: Iterable[TfNode], cut_cycles: bool = False) -> tuple[dict[str, TfNode], bool]:
    """The nodes by name, each after its inputs, and whether loops had to be opened to get there.

    Any other cycle is an error, unless `cut_cycles` allows dropping the edge that closes it.
    """
    by_name: dict[str, TfNode] = {}
    for node in nodes:
        if not node.name or not node.op:
            raise OpweaveError(f"node number {len(by_name) + 1} has no {'op' if node.name else 'name'}")
        if by_name.setdefault(node.name, node) is not node:
            raise OpweaveError(f"two nodes are named {node.name!r}")
    for node in by_name.values():
        for name in node.predecessors():
            if name not in by_name:
                raise OpweaveError(f"node {node.name!r} has the input {name!r}, but there is no such node")
    has_loops = _open_loops(by_name)

    names = list(by_name)
    numbers = {name: number for number, name in enumerate(names)}
    needs = [[numbers[name] for name in node.predecessors()] for node in by_name.values()]
    try:
        order = depth_first_order(needs, skip_cycles=cut_cycles)
    except CycleError as error:
        cycle = [names[number] for number in (*error.cycle, error.cycle[0])]
        shown = " -> ".join(cycle[:12]) + (" -> ..." if len(cycle) > 12 else "")
        raise OpweaveError(f"these nodes form a cycle that is not a TensorFlow loop: {shown}") from None
    ordered: dict[str, TfNode] = {}
    for number in order:
        node = by_name[names[number]]
        if cut_cycles:
            node.inputs = [source for source in node.inputs if source[0] in ordered]
            node.after = [name for name in node.after if name in ordered]
        ordered[node.name] = node
    return ordered, has_loops


def _open_loops(nodes: dict[str, TfNode]) -> bool:
    """Drop each edge from NextIteration to Merge. Its Exit waits for it instead, or nothing would wait for the body.

    Enter -> Merge -> Switch -> body -> NextIteration
                         \\-> Exit <- - - - - -/
    """
    dropped: dict[str, list[str]] = {}
    for node in nodes.values():
        if node.op in ("Merge", "RefMerge"):
            dropped[node.name] = [name for name, _ in node.inputs if nodes[name].op in NEXT_ITERATIONS]
            node.inputs = [source for source in node.inputs if nodes[source[0]].op not in NEXT_ITERATIONS]
    for node in nodes.values():
        if node.op in ("Exit", "RefExit") and node.inputs:
            for merge, _ in nodes[node.inputs[0][0]].inputs[:1]:
                node.after += dropped.get(merge, [])
    return any(dropped.values())


def consumers_of(nodes: dict[str, TfNode], control: bool) -> dict[str, list[TfNode]]:
    consumers: dict[str, list[TfNode]] = {name: [] for name in nodes}
    for node in nodes.values():
        for name in node.predecessors() if control else (name for name, _ in node.inputs):
            consumers[name].append(node)
    return consumers

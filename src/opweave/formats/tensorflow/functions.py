"""Inline library functions, where TensorFlow 2 keeps nearly all of a model's work.

A body's nodes are named `call/node`. Whatever read a result of the call reads it straight from the body, so a call
is no barrier; the call itself stays, as a NoOp that ends the body, for the control edges that wait on it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from opweave.core.errors import OpweaveError
from opweave.formats.limits import MAX_NESTING, MAX_OPS
from opweave.formats.tensorflow.nodes import Output, TfNode, node_from, words

CALLS = words("PartitionedCall StatefulPartitionedCall TPUPartitionedCall")
_LOOPS = words("While StatelessWhile")
_BRANCHES = words("If StatelessIf Case StatelessCase")
_CHECKPOINT_OPS = words("SaveV2 RestoreV2 MergeV2Checkpoints")

# A body names outputs (`node:backprop:0`) where a graph numbers them. Names that are absent here are the first.
_OUTPUT_NAMES = {
    "FusedBatchNormGrad": "x_backprop scale_backprop offset_backprop reserve_space_3 reserve_space_4 reserve_space_5",
    "FusedBatchNorm": "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    "SoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "BroadcastGradientArgs": "r0 r1",
    "MaxPoolWithArgmax": "output argmax",
    "Switch": "output_false output_true",
    "Merge": "output value_index",
    "TensorListPopBack": "output_handle tensor",
    "TopK": "values indices",
    "Unique": "y idx count",
}


@dataclass(slots=True)
class Inlined:
    nodes: list[TfNode]
    counts: Counter[str] = field(default_factory=Counter)  # Of "calls", "loops" and "branches".


def inline_functions(graph: Any, left_alone: frozenset[str]) -> Inlined:
    """A GraphDef's nodes, and the bodies of all its calls except checkpointing and those named in `left_alone`."""
    library = {
        function.signature.name: function
        for function in graph.library.function
        if not any(node.op in _CHECKPOINT_OPS for node in function.node_def)
    }
    result = Inlined([node_from(node.name, node.op, node.attr, node.device, node.input) for node in graph.node])
    calls = [node for node in result.nodes if node.name not in left_alone and _callees(node.op, node.attrs, library)]
    called = [name for call in calls for name in _callees(call.op, call.attrs, library)]
    if len(result.nodes) + _inlined_size(called, library) > MAX_OPS:
        raise OpweaveError(f"with its functions inlined, the graph has more than the limit of {MAX_OPS:,} nodes")

    inliner = _Inliner(library, result, {node.name for node in result.nodes})
    while calls:
        first_new = len(result.nodes)
        inliner.expand(calls.pop())
        calls += [node for node in result.nodes[first_new:] if _callees(node.op, node.attrs, library)]
    for node in result.nodes:
        node.inputs = [inliner.resolve(source) for source in node.inputs]
    return result


def _callees(op: str, attrs: Any, library: dict[str, Any]) -> list[str]:
    if op in library:
        return [op]
    if op in CALLS:
        keys = ["f"]
    elif op in _LOOPS:
        keys = ["cond", "body"]
    elif op in _BRANCHES:
        keys = ["branches"] if op.endswith("Case") else ["then_branch", "else_branch"]
    else:
        return []
    if not all(key in attrs for key in keys):
        return []
    names = [function.name for key in keys for function in attrs[key].list.func or [attrs[key].func]]
    return names if all(name in library for name in names) else []


def _inlined_size(called: list[str], library: dict[str, Any]) -> int:
    """Counted before anything is copied: a few functions that each call the next twice make billions of nodes."""
    sizes: dict[str, int] = {}
    depths: dict[str, int] = {}
    inner = {
        name: [callee for node in function.node_def for callee in _callees(node.op, node.attr, library)]
        for name, function in library.items()
    }
    path: list[str] = []
    waiting = [iter(called)]
    while True:
        name = next((name for name in waiting[-1] if name not in sizes), None)
        if name in path:
            raise OpweaveError(f"the function {name!r} calls itself, so it cannot be inlined")
        if name is not None:
            path.append(name)
            waiting.append(iter(inner[name]))
        elif len(waiting) == 1:
            break
        else:
            waiting.pop()
            name = path.pop()
            sizes[name] = len(library[name].node_def) + sum(sizes[callee] for callee in inner[name])
            depths[name] = 1 + max((depths[callee] for callee in inner[name]), default=0)
        if len(path) + depths.get(name, 0) > MAX_NESTING:
            raise OpweaveError(f"calls through the function {name!r} are nested more than {MAX_NESTING} deep")
    return sum(sizes[name] for name in called)


@dataclass(slots=True)
class _Inliner:
    library: dict[str, Any]
    result: Inlined
    taken: set[str]
    aliases: dict[Output, Output] = field(default_factory=dict)

    def expand(self, call: TfNode) -> None:
        functions = [self.library[name] for name in _callees(call.op, call.attrs, self.library)]
        ends: list[str] = []
        if call.op in _BRANCHES:
            self.result.counts["branches"] += 1
            gate = call.after + [name for name, _ in call.inputs[:1]]
            scopes = ["then", "else"] if call.op.endswith("If") else [f"branch{n}" for n in range(len(functions))]
            branches = [
                self._copy(function, call, f"{call.name}/{scope}/", call.inputs[1:], gate, ends)
                for scope, function in zip(scopes, functions, strict=False)
            ]
            results = []
            for index, choices in enumerate(zip(*branches, strict=False)):
                merge = TfNode(self._free(f"{call.name}/output_{index}"), "Merge", {}, call.device, f"{call.name}/")
                merge.inputs, merge.after = list(choices), list(gate)
                self.result.nodes.append(merge)
                results.append((merge.name, 0))
        elif call.op in _LOOPS:
            self.result.counts["loops"] += 1
            condition = self._copy(functions[0], call, f"{call.name}/cond/", call.inputs, call.after, ends)
            gate = call.after + [name for name, _ in condition]
            results = self._copy(functions[-1], call, f"{call.name}/body/", call.inputs, gate, ends)
        else:
            self.result.counts["calls"] += 1
            results = self._copy(functions[0], call, f"{call.name}/", call.inputs, call.after, ends)
        self.aliases.update({(call.name, port): source for port, source in enumerate(results)})
        call.op = "NoOp"
        call.attrs = {}
        call.inputs = []
        call.after = call.after + ends

    def _copy(
        self, function: Any, call: TfNode, prefix: str, arguments: list[Output], gate: list[str], ends: list[str]
    ) -> list[Output]:
        """Add one copy of a body, which starts after `gate`. Returns its results, and adds its last nodes to `ends`."""
        title = f"the function {function.signature.name!r}"
        parameters = [parameter.name for parameter in function.signature.input_arg]
        if len(parameters) != len(arguments):
            raise OpweaveError(
                f"{title} takes {len(parameters)} inputs, but node {call.name!r} gives it {len(arguments)}"
            )
        bound = dict(zip(parameters, arguments, strict=True))
        body = {
            node.name: TfNode(self._free(prefix + node.name), node.op, node.attr, node.device or call.device, prefix)
            for node in function.node_def
        }
        if len(body) < len(function.node_def):
            raise OpweaveError(f"{title} has two nodes of the same name")

        def source_of(text: str) -> Output:
            name, _, output = text.partition(":")
            if name in bound and not (output and name in body):
                return bound[name]
            if name not in body:
                raise OpweaveError(f"{title} uses {text!r}, but has no such node or argument")
            return body[name].name, self._port(body[name].op, output)

        used = set()
        for definition in function.node_def:
            node = body[definition.name]
            node.inputs = [source_of(text) for text in definition.input if not text.startswith("^")]
            node.after = [source_of(text[1:])[0] for text in definition.input if text.startswith("^")]
            used.update(node.predecessors())
            # A call's arguments reach its body one by one, so an inner call must carry the gate itself.
            is_first = not any(text.partition(":")[0].lstrip("^") in body for text in definition.input)
            if is_first or _callees(node.op, node.attrs, self.library):
                node.after += gate
        self.result.nodes += body.values()
        ends += [node.name for node in body.values() if node.name not in used]
        return [source_of(function.ret.get(output.name, output.name)) for output in function.signature.output_arg]

    def _port(self, op: str, output: str) -> int:
        name, _, index = output.partition(":")
        if op in self.library:
            names = [result.name for result in self.library[op].signature.output_arg]
        else:
            names = next((text.split() for start, text in _OUTPUT_NAMES.items() if op.startswith(start)), [])
        return (names.index(name) if name in names else 0) + (int(index[:9]) if index.isdecimal() else 0)

    def _free(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def resolve(self, source: Output) -> Output:
        seen = set()
        while source in self.aliases:
            if source in seen:
                raise OpweaveError(f"the call {source[0]!r} takes its own result as an input, which is a cycle")
            seen.add(source)
            source = self.aliases[source]
        self.aliases.update(dict.fromkeys(seen, source))
        return source

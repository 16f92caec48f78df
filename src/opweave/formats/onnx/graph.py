"""Turning an ONNX model into a graph: an operator per node, and each weight on the first node that reads it."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from opweave.core.errors import OpweaveError
from opweave.core.estimates import ESTIMATE_NOTE, estimate_s
from opweave.formats.onnx.axes import size_axes
from opweave.formats.onnx.costs import node_s
from opweave.formats.onnx.model import ONNX_KIND, Axes
from opweave.formats.onnx.shapes import infer_outputs
from opweave.formats.onnx.structure import (
    bodies,
    layer_of,
    running_order,
    tensors_read,
    unique_names,
    with_functions_inlined,
)
from opweave.formats.onnx.tensors import Inputs, OnnxTensor, attributes, stored_tensor, typed_tensor
from opweave.formats.records import FileInput, FileOp, GraphFile, Source

_SMALL_ELEMENTS = 16  # Up to this, a Constant or an integer tensor is a setting (a shape, pads, scales), not a weight.
_INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)

_Scope = ChainMap[str, OnnxTensor]


@dataclass(frozen=True, slots=True)
class _Step:
    op: FileOp  # Without its edges.
    reads: list[OnnxTensor]
    writes: list[OnnxTensor]


def read_model(data: bytes, axes: Axes) -> GraphFile:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise OpweaveError("the ONNX model is truncated or damaged: copy or export it again.") from None
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise OpweaveError("the ONNX model is truncated, as it lacks its graph or operator sets: export it again.")
    if not model.graph.node:
        raise OpweaveError("the ONNX model has no nodes: export it again.")
    model = with_functions_inlined(model)
    open_axes = size_axes(model.graph, axes)
    walk = _Walk({"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import})
    steps, _ = walk.graph(model.graph, ChainMap(), [])
    _connect(steps)
    source = Source(kind=ONNX_KIND, times="estimated", counts={"nodes": len(steps)}, notes=walk.notes(open_axes))
    return GraphFile(source=source, ops=[step.op for step in steps])


class _Walk:
    """Visits nodes in running order, working out shapes, times and parameters."""

    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._makers: dict[OnnxTensor, FileOp] = {}  # Of weights that a node makes.
        self._symbolic_inputs: list[str] = []
        self._guessed: Counter[str] = Counter()
        self._with_bodies = 0

    def notes(self, open_axes: Sequence[str]) -> list[str]:
        notes = [ESTIMATE_NOTE]
        if self._symbolic_inputs:
            notes.append(f"Symbolic dimensions are taken as 1, in these inputs: {_listed(self._symbolic_inputs)}.")
        if open_axes:
            notes.append(f"--shape NAME=SIZE gives these axes another size than 1: {_listed(open_axes)}.")
        if self._guessed:
            kinds = _listed([op_type for op_type, _ in self._guessed.most_common()])
            notes.append(f"Unknown shapes are guessed for {self._guessed.total()} of the nodes ({kinds}).")
        if self._with_bodies:
            notes.append(
                f"Bodies count once in {self._with_bodies} of the nodes: a loop for one iteration, "
                "an If for its known or else its slower branch."
            )
        return notes

    def graph(self, graph: onnx.GraphProto, outer: _Scope, arguments: Inputs) -> tuple[list[_Step], list[OnnxTensor]]:
        """Its steps and its outputs."""
        scope = outer.new_child(_initializers(graph))
        for at, value in enumerate(graph.input):
            if value.name in scope.maps[0]:  # Older models list their weights as inputs too.
                continue
            argument = arguments[at] if at < len(arguments) else None
            scope[value.name] = argument or typed_tensor(value.type)
            if scope[value.name].is_guess and len(outer.maps) == 1:
                self._symbolic_inputs.append(value.name)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        nodes = list(graph.node)
        names = unique_names(nodes)
        steps = [self._node(nodes[at], names[at], scope, declared) for at in running_order(nodes, names)]
        return steps, [scope[value.name] for value in graph.output if value.name in scope]

    def _node(self, node: onnx.NodeProto, name: str, scope: _Scope, declared: dict[str, onnx.TypeProto]) -> _Step:
        try:
            reads = {tensor: scope[tensor] for tensor in tensors_read(node)}
        except KeyError as error:
            raise OpweaveError(f"node {name!r} reads the unknown input {error}: export the model again.") from None
        inputs = [reads.get(tensor) for tensor in node.input]
        outputs = infer_outputs(node, inputs, self._opsets, declared, reads)
        op = FileOp(name=name, seconds=0, type=node.op_type, phase="forward", layer=layer_of(node))
        for tensor in reads.values():
            self._claim_weight(op, tensor)
        if bodies(node):
            op.seconds = self._bodies_s(node, op, scope, inputs, outputs)
        else:
            op.seconds = node_s(node, inputs, outputs)
            self._mark_constants(node, op, inputs, outputs)
        table = inputs[0] if inputs and node.op_type in ("Gather", "GatherBlockQuantized") else None
        if table and table.is_constant and not _is_setting(table) and table.element_type not in _INDEX_TYPES:
            op.type = "embedding"
        written = {tensor_name: tensor for tensor_name, tensor in zip(node.output, outputs, strict=True) if tensor_name}
        if outputs and outputs[0].is_guess:
            self._guessed[node.op_type] += 1
        scope.update(written)
        return _Step(op, list(reads.values()), list(written.values()))

    def _claim_weight(self, op: FileOp, tensor: OnnxTensor) -> None:
        if tensor.weight_bytes and (maker := self._makers.get(tensor)):
            maker.colocate = op.colocate = op.name
            maker.layer = op.layer
        op.parameter_bytes += tensor.weight_bytes
        tensor.weight_bytes = 0

    def _mark_constants(self, node: onnx.NodeProto, op: FileOp, inputs: Inputs, outputs: list[OnnxTensor]) -> None:
        if not (inputs or node.op_type == "Constant") or not all(tensor.is_constant for tensor in inputs if tensor):
            return
        for tensor in outputs:
            tensor.is_constant = True
            is_large_constant = node.op_type == "Constant" and tensor.elements > _SMALL_ELEMENTS
            if is_large_constant or (node.op_type == "ConstantOfShape" and not _is_setting(tensor)):
                tensor.weight_bytes = tensor.size_bytes
                self._makers[tensor] = op
                op.seconds = estimate_s()

    def _bodies_s(
        self, node: onnx.NodeProto, op: FileOp, scope: _Scope, inputs: Inputs, outputs: list[OnnxTensor]
    ) -> float:
        """The time of the node's bodies. They also give it parameters, and the shapes that ONNX leaves open."""
        self._with_bodies += 1
        runs = []
        for body in bodies(node):
            steps, results = self.graph(body, scope, _body_arguments(node, inputs))
            for result in results:
                self._claim_weight(op, result)
            op.parameter_bytes += sum(step.op.parameter_bytes for step in steps)
            seconds = sum(step.op.seconds for step in steps if isinstance(step.op.seconds, float))
            runs.append((_is_taken(node, body, inputs), seconds, results))
        is_taken, seconds, results = max(runs, key=lambda run: run[:2])
        results = results[1:] if node.op_type == "Loop" else results  # A loop body's first output is its condition.
        for at, (output, result) in enumerate(zip(outputs, results, strict=False)):
            is_carried = node.op_type == "If" or (node.op_type == "Loop" and at < len(inputs) - 2)
            if output.is_guess and is_carried:
                outputs[at] = replace(result, value=result.value if is_taken else None, is_constant=False)
            elif output.is_guess and node.op_type == "Loop":
                outputs[at] = OnnxTensor(result.element_type, (1, *result.shape), is_guess=True)
        return estimate_s() + seconds


def _initializers(graph: onnx.GraphProto) -> dict[str, OnnxTensor]:
    tensors = {stored.name: stored_tensor(stored) for stored in graph.initializer}
    for tensor in tensors.values():
        tensor.weight_bytes = 0 if _is_setting(tensor) else tensor.size_bytes
    for sparse in graph.sparse_initializer:
        tensor = tensors[sparse.values.name] = stored_tensor(sparse)
        tensor.weight_bytes = tensor.size_bytes  # Operators read it as a dense tensor.
    return tensors


def _is_setting(tensor: OnnxTensor) -> bool:
    return tensor.element_type in _INDEX_TYPES and tensor.elements <= _SMALL_ELEMENTS


def _is_taken(node: onnx.NodeProto, body: onnx.GraphProto, inputs: Inputs) -> bool:
    """Whether this is the branch of an If that its condition is known to choose."""
    condition = inputs[0].value if node.op_type == "If" and inputs and inputs[0] else None
    return condition is not None and body == attributes(node).get("then_branch" if condition.all() else "else_branch")


def _body_arguments(node: onnx.NodeProto, inputs: Inputs) -> Inputs:
    """What a body gets in its first iteration, without values, which differ from one iteration to the next."""
    arguments = [
        OnnxTensor(tensor.element_type, tensor.shape, container=tensor.container) if tensor else None
        for tensor in inputs
    ]
    if node.op_type == "Loop":
        return [None, None, *arguments[2:]]
    if node.op_type != "Scan":
        return []
    options = attributes(node)
    scanned = arguments[len(arguments) - options.get("num_scan_inputs", 0) :]
    for tensor, axis in zip(scanned, options.get("scan_input_axes") or [0] * len(scanned), strict=False):
        if tensor:
            tensor.shape = tuple(size for at, size in enumerate(tensor.shape) if at != axis % len(tensor.shape))
    return arguments


def _connect(steps: Sequence[_Step]) -> None:
    """Adds the edges. An operator has one output, so a node's most read tensor is that, and the others travel apart."""
    readers = Counter(tensor for step in steps for tensor in step.reads)
    edges: dict[OnnxTensor, str | FileInput] = {}
    for step in steps:
        step.op.inputs = [edges[tensor] for tensor in step.reads if tensor in edges]
        if step.writes:
            edges |= {tensor: FileInput(step.op.name, tensor.size_bytes) for tensor in step.writes}
            main = max(step.writes, key=readers.__getitem__)
            edges[main] = step.op.name
            step.op.output_bytes = main.size_bytes


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

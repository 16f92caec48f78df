"""Find every tensor's shape in one pass: sizes that the file records win, and rules fill in the rest.

A size that nothing fixes, usually the batch, is 1 from where it enters, so that everything after it agrees.
"""

from dataclasses import dataclass, field

from opweave.formats.tensorflow.nodes import CONSTANTS, FORWARDERS, VARIABLES, Output, TfNode, words
from opweave.formats.tensorflow.shape_rules import RULES
from opweave.formats.tensorflow.tensors import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    MAX_ELEMENTS,
    MAX_VALUES,
    RESOURCE,
    VARIANT,
    Shape,
    TfTensor,
    constant_from,
    is_plausible,
    shape_from,
)

_PREDICATES = words("""Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot All Any
    IsNan IsInf IsFinite InTopK InTopKV2 IsVariableInitialized VarIsInitializedOp""")
_DEFAULT_TYPES = {  # Exports strip attributes that have their default value.
    **dict.fromkeys(_PREDICATES, BOOL),
    **dict.fromkeys(("Shape", "ShapeN", "Size", "Rank", "VariableShape"), INT32),
    **dict.fromkeys(("ArgMax", "ArgMin", "Where"), INT64),
}
_HANDLES = words("""Stack StackV2 TensorArrayV3 TensorArrayGradV3 Iterator IteratorV2 OneShotIterator
    FIFOQueueV2 PaddingFIFOQueueV2 RandomShuffleQueueV2 HashTableV2""")
_LIST_WRITES = words("TensorListFromTensor TensorListSetItem TensorListPushBack TensorListReserve EmptyTensorList")
_UNKNOWN = TfTensor()


@dataclass(slots=True)
class Shapes:
    outputs: dict[str, list[TfTensor]] = field(default_factory=dict)
    handles: set[str] = field(default_factory=set)  # Nodes that give a resource's handle, and not its contents.
    assumed_sizes: bool = False  # Whether some size was taken to be 1.

    def of(self, source: Output) -> TfTensor:
        outputs = self.outputs[source[0]]
        return outputs[source[1]] if source[1] < len(outputs) else _UNKNOWN

    def is_handle(self, source: Output) -> bool:
        return source[0] in self.handles


def infer_shapes(nodes: dict[str, TfNode]) -> Shapes:
    shapes = Shapes()
    for node in nodes.values():
        _assume_one_row(node, shapes)
        inputs = [shapes.of(source) for source in node.inputs]
        hands_on_handle = node.op in FORWARDERS and node.inputs and shapes.is_handle(node.inputs[0])
        if node.op in _HANDLES or node.is_variable_handle or hands_on_handle:
            shapes.handles.add(node.name)
        derived = _derived(node, inputs)
        recorded = [] if node.name in shapes.handles else _recorded(node)
        outputs = []
        for port in range(max(len(derived), len(recorded))):
            tensor = derived[port] if port < len(derived) else _UNKNOWN
            shape = _combined(recorded[port] if port < len(recorded) else None, tensor.shape)
            if shape is not None and min(shape, default=0) < 0:
                shapes.assumed_sizes = True
                shape = tuple(1 if size < 0 else size for size in shape)
            values = tensor.values if shape == tensor.shape else None
            if values and (len(values) > MAX_VALUES or max(map(abs, values)) > MAX_ELEMENTS):
                values = None
            shape = shape if shape is not None and is_plausible(shape) else None
            outputs.append(TfTensor(shape, _dtype(node, port, inputs), values))
        shapes.outputs[node.name] = outputs
        _learn_contents(node, inputs, nodes, shapes)
    return shapes


def _assume_one_row(node: TfNode, shapes: Shapes) -> None:
    """Old graphs give placeholders no shape at all, but the matrix that one is multiplied by tells its width."""
    if node.op == "MatMul" and len(node.inputs) == 2 and not node.flag("transpose_a", "transpose_b"):
        (name, port), matrix = node.inputs[0], shapes.of(node.inputs[1])
        if port == 0 and matrix.shape and not shapes.of((name, 0)).shape:
            shapes.outputs[name][:1] = [TfTensor((1, matrix.shape[0]), matrix.dtype)]
            shapes.assumed_sizes = True


def _derived(node: TfNode, inputs: list[TfTensor]) -> list[TfTensor]:
    if node.op in CONSTANTS:
        return [constant_from(node.attrs["value"].tensor)] if "value" in node.attrs else []
    if node.is_variable_handle and node.op not in VARIABLES:
        held = node.attrs["_handle_shapes"].list.shape if "_handle_shapes" in node.attrs else []
        return [TfTensor(shape_from(held[0]) if held else None)]
    if node.op in VARIABLES or node.op in ("Placeholder", "PlaceholderV2", "TemporaryVariable"):
        return [TfTensor(shape_from(node.attrs["shape"].shape))] if "shape" in node.attrs else []
    if node.op.startswith(("Apply", "SparseApply")):
        return inputs[:1]
    if node.op not in RULES:
        for key in ("output_shapes", "shapes"):  # Iterators and queues.
            if key in node.attrs:
                return [TfTensor(shape_from(shape)) for shape in node.attrs[key].list.shape]
        return []
    try:
        return RULES[node.op](node, inputs)
    except (ValueError, LookupError, ArithmeticError):  # An input is unknown, or does not fit the operator.
        return []


def _recorded(node: TfNode) -> list[Shape | None]:
    if "_output_shapes" not in node.attrs or node.op in _LIST_WRITES or _forwards_handle(node):
        return []
    return [shape_from(shape) for shape in node.attrs["_output_shapes"].list.shape]


def _forwards_handle(node: TfNode) -> bool:
    return "T" in node.attrs and node.attrs["T"].type in (RESOURCE, VARIANT)


def _combined(recorded: Shape | None, derived: Shape | None) -> Shape | None:
    if recorded is None or derived is None:
        return derived if recorded is None else recorded
    if len(recorded) != len(derived):
        return recorded
    return tuple(other if size < 0 else size for size, other in zip(recorded, derived, strict=True))


def _dtype(node: TfNode, port: int, inputs: list[TfTensor]) -> int:
    if node.is_variable_handle and node.op not in VARIABLES:
        return FLOAT
    for key in ("output_types", "component_types", "dtypes", "Tout", "T"):
        if key in node.attrs and port < len(node.attrs[key].list.type):
            return int(node.attrs[key].list.type[port]) % 100
    for key in ("DstT", "out_type", "output_type", "dtype", "element_dtype", "elem_type"):
        if key in node.attrs:
            return int(node.attrs[key].type) % 100
    if node.op in _DEFAULT_TYPES:
        return _DEFAULT_TYPES[node.op]
    if "T" in node.attrs and not _forwards_handle(node):
        return int(node.attrs["T"].type) % 100
    return inputs[0].dtype if inputs else FLOAT


def _learn_contents(node: TfNode, inputs: list[TfTensor], nodes: dict[str, TfNode], shapes: Shapes) -> None:
    """A handle holds what is pushed on it, which the gradient's loop will pop, or what is read from it."""
    if node.op == "ReadVariableOp" and inputs and inputs[0].shape is None and shapes.is_handle(node.inputs[0]):
        shapes.outputs[node.inputs[0][0]] = shapes.outputs[node.name]
    if node.op in ("StackPush", "StackPushV2") and len(inputs) > 1:
        handle = nodes[node.inputs[0][0]]
        while handle.op in ("Enter", "RefEnter") and handle.inputs:
            handle = nodes[handle.inputs[0][0]]
        if handle.op in ("Stack", "StackV2"):
            shapes.outputs[handle.name] = [inputs[1]]

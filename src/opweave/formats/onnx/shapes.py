"""The outputs of one ONNX node, given its inputs.

Inference goes node by node, so that computed shapes feed the next node and an unknown operator stops nothing.
In order of trust: what ONNX infers, what the file declares, and a guess that an output is like the largest input.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from opweave.formats.onnx.tensors import Inputs, OnnxTensor, attributes, constant_tensor, dimensions, typed_tensor
from opweave.formats.onnx.values import fill_values

# ONNX Runtime's fused and quantised operators: the standard one with the same output shape, and the inputs it takes.
STAND_INS = {
    "DynamicQuantizeLSTM": ("LSTM", (0, 1, 2)),
    "DynamicQuantizeMatMul": ("MatMul", (0, 1)),
    "FusedConv": ("Conv", (0, 1)),
    "FusedGemm": ("Gemm", (0, 1)),
    "FusedMatMul": ("MatMul", (0, 1)),
    "MatMulIntegerToFloat": ("MatMul", (0, 1)),
    "QGemm": ("Gemm", (0, 3)),
    "QLinearAdd": ("Add", (0, 3)),
    "QLinearAveragePool": ("AveragePool", (0,)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,)),
    "QLinearMul": ("Mul", (0, 3)),
}
_STAND_IN_OPSET = 13


def infer_outputs(
    node: onnx.NodeProto,
    inputs: Inputs,
    opsets: Mapping[str, int],
    declared: Mapping[str, onnx.TypeProto],
    captured: Mapping[str, OnnxTensor],
) -> list[OnnxTensor]:
    """A tensor for each output. `captured` holds the outer tensors that the node's bodies read."""
    if node.op_type == "Constant":
        return [constant_tensor(node) for _ in node.output]
    inferred = _infer(node, inputs, opsets, captured) or _infer_extension(node, inputs)
    outputs = [_best(inferred.get(name), declared.get(name), inputs) for name in node.output]
    fill_values(node, inputs, outputs)
    return outputs


def _infer(
    node: onnx.NodeProto, inputs: Inputs, opsets: Mapping[str, int], captured: Mapping[str, OnnxTensor]
) -> dict[str, onnx.TypeProto]:
    known = {name: tensor for name, tensor in zip(node.input, inputs, strict=True) if tensor}
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        return shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain),
            node,
            {name: tensor.type_proto() for name, tensor in {**captured, **known}.items()},
            {name: numpy_helper.from_array(tensor.value) for name, tensor in known.items() if tensor.value is not None},
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
    except Exception:  # An unknown operator or unfitting inputs; the native code raises many types for them.
        return {}


def _infer_extension(node: onnx.NodeProto, inputs: Inputs) -> dict[str, onnx.TypeProto]:
    """Output types of ONNX Runtime's operators that change the shape of their input."""
    if not inputs or not inputs[0] or not node.output:
        return {}
    first, options = inputs[0], attributes(node)
    if node.op_type in STAND_INS:
        op_type, positions = STAND_INS[node.op_type]
        operands = [inputs[at] for at in positions if at < len(inputs)]
        stand_in = helper.make_node(op_type, [str(at) for at in range(len(operands))], node.output)
        allowed = onnx.defs.get_schema(op_type, _STAND_IN_OPSET).attributes
        stand_in.attribute.extend(attribute for attribute in node.attribute if attribute.name in allowed)
        floats = [OnnxTensor(TensorProto.FLOAT, tensor.shape) if tensor else None for tensor in operands]
        types = _infer(stand_in, floats, {"": _STAND_IN_OPSET}, {})
        if node.op_type != "MatMulIntegerToFloat":
            for type_proto in types.values():
                type_proto.tensor_type.elem_type = first.element_type
        return types
    if node.op_type in ("MatMulNBits", "MatMulBnb4") and "N" in options:
        return {node.output[0]: helper.make_tensor_type_proto(first.element_type, (*first.shape[:-1], options["N"]))}
    if node.op_type == "EmbedLayerNormalization" and len(inputs) > 2 and (table := inputs[2]):
        return {node.output[0]: helper.make_tensor_type_proto(table.element_type, (*first.shape, *table.shape[1:]))}
    return {}


def _best(inferred: onnx.TypeProto | None, declared: onnx.TypeProto | None, inputs: Inputs) -> OnnxTensor:
    inferred_sizes, declared_sizes = dimensions(inferred), dimensions(declared)
    if inferred and inferred_sizes is not None:
        tensor = typed_tensor(inferred)
        if tensor.is_guess and declared_sizes and len(declared_sizes) == len(inferred_sizes):
            sizes = [
                given if size is None else size for size, given in zip(inferred_sizes, declared_sizes, strict=True)
            ]
            tensor.shape, tensor.is_guess = tuple(1 if size is None else size for size in sizes), None in sizes
        return tensor
    if declared and declared_sizes is not None:
        return typed_tensor(declared)
    present = [tensor for tensor in inputs if tensor]
    activations = [tensor for tensor in present if not tensor.is_constant] or present
    like = max(activations, key=lambda tensor: tensor.elements, default=OnnxTensor(TensorProto.FLOAT, ()))
    typed = typed_tensor(inferred) if inferred and inferred.WhichOneof("value") else like
    return OnnxTensor(typed.element_type, like.shape, is_guess=True, container=typed.container)

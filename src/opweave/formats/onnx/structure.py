"""The nodes of an ONNX model: their bodies, their order, their names, and the functions they call."""

import re
from collections.abc import Iterable, Sequence

import onnx
import onnx.inliner

from opweave.core.errors import OpweaveError
from opweave.core.ordering import CycleError, topological_order
from opweave.formats.limits import MAX_NESTING, MAX_OPS


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for field in node.attribute for body in ([field.g] if field.HasField("g") else field.graphs)]


def tensors_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer tensors that its bodies read; each once."""
    names = list(node.input)
    for body in bodies(node):
        own = {value.name for value in body.input} | {stored.name for stored in body.initializer}
        own |= {sparse.values.name for sparse in body.sparse_initializer}
        own |= {name for inner in body.node for name in inner.output}
        read = [name for inner in body.node for name in tensors_read(inner)] + [value.name for value in body.output]
        names += [name for name in read if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def running_order(nodes: Sequence[onnx.NodeProto], names: Sequence[str]) -> list[int]:
    """The nodes' positions with producers first, otherwise as in the file. Edited models are often unsorted."""
    producers: dict[str, int] = {}
    for at, node in enumerate(nodes):
        for tensor in filter(None, node.output):
            if producers.setdefault(tensor, at) != at:
                raise OpweaveError(
                    f"nodes {names[producers[tensor]]!r} and {names[at]!r} both write {tensor!r}: rename one output."
                )
    needs = [[producers[name] for name in tensors_read(node) if name in producers] for node in nodes]
    try:
        return topological_order(needs)
    except CycleError as error:
        round_trip = [*error.cycle, error.cycle[0]]
        cycle = " -> ".join(repr(names[at]) for at in round_trip[:12])
        raise OpweaveError(f"nodes form a cycle, {cycle}: remove one of these edges.") from None


def unique_names(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    given, used = {node.name for node in nodes}, set[str]()
    names = []
    for at, node in enumerate(nodes):
        name = node.name
        if not name or name in used:
            name = f"{name or node.op_type}_{at}"
            while name in given or name in used:
                name += "_"
        used.add(name)
        names.append(name)
    return names


def layer_of(node: onnx.NodeProto) -> str:
    """The path of the PyTorch module that the node came from, where the exporter recorded one."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # "['', 'layer1', 'layer1.0', 'conv2d']"
            return "".join(re.findall(r"'([^']*)'", entry.value)[-2:-1])
    scopes = node.name.split("/")[1:-1] if node.name.startswith("/") else []  # "/layer1/layer1.0/conv1/Conv"
    inner_scopes = [*scopes, ""][1:]
    return ".".join(
        scope for scope, inner in zip(scopes, inner_scopes, strict=True) if not inner.startswith(scope + ".")
    )


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def inlined_size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        size = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in sizes:
                if depth > MAX_NESTING:
                    raise OpweaveError(
                        f"function {node.op_type!r} calls itself or is nested more than {MAX_NESTING} deep: "
                        "export the model without functions."
                    )
                sizes[key] = inlined_size(functions[key].node, depth + 1)
            size += max(1, sizes.get(key, 1)) + sum(inlined_size(body.node, depth + 1) for body in bodies(node))
        return size

    if inlined_size(model.graph.node, 0) > MAX_OPS:
        raise OpweaveError(f"the model has more than {MAX_OPS:,} nodes with its functions inlined: export a part.")
    if not functions:
        return model
    # The inliner passes over a function whose operator sets differ from the model's.
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            if opset.domain not in versions:
                model.opset_import.append(opset)
            opset.version = versions.setdefault(opset.domain, opset.version)
    return onnx.inliner.inline_local_functions(model)

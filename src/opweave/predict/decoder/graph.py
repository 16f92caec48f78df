"""A decoder's micro-batch on one rank as a graph file, with each operator's time on the GPU."""

from itertools import pairwise

from opweave.core.decoder import CONFIG_KIND, Decoder
from opweave.core.graph import Phase
from opweave.formats.gpu_costs import GpuCosts
from opweave.formats.records import FileOp, GraphFile, Profile, Source
from opweave.predict.decoder.layers import DecoderLayers
from opweave.predict.decoder.operators import BLOCK, layer_names, parameters_of


def source_of(decoder: Decoder) -> Source:
    parameters = parameters_of(decoder)
    note = (
        f"It is a {decoder.family} of {parameters:,} parameters in {decoder.blocks} blocks. Its times are estimated "
        "from its shapes and the GPUs' data sheets; none is measured."
    )
    counts = {"parameters": parameters, "blocks": decoder.blocks}
    return Source(kind=CONFIG_KIND, times="estimated", counts=counts, notes=[note])


def graph_of(layers: DecoderLayers, costs: GpuCosts) -> GraphFile:
    times, training = layers.times(costs), layers.training
    forward: list[FileOp] = []
    backward: list[FileOp] = []
    weight_grads: list[FileOp] = []
    for layer, kind in zip(layer_names(layers.decoder), layers.kinds, strict=True):
        is_recomputed = training.recompute and kind == BLOCK
        for operator in layers.operators[kind]:
            forward_s, input_s, weight_s = times.operator_s(operator)
            name, weight_bytes = f"{layer}.{operator.name}", operator.parameters * training.element_bytes
            saved_bytes = operator.saved_bytes
            if is_recomputed:
                input_s += forward_s
                saved_bytes = layers.hidden_bytes if operator is layers.operators[kind][0] else 0
            input_bytes = forward[-1].output_bytes if forward else 0
            op = FileOp(name=name, seconds=forward_s, type=operator.type, phase="forward", layer=layer, colocate=layer)
            op.output_bytes, op.parameter_bytes = operator.output_bytes, weight_bytes
            op.saved_bytes, op.memory_bytes = saved_bytes, weight_bytes + saved_bytes
            forward.append(op)
            backward.append(_gradient_of(op, "input_grad", input_s, input_bytes))
            weight_grads.append(_gradient_of(op, "weight_grad", weight_s, weight_bytes))
    for earlier, later in pairwise(forward):
        later.inputs = [earlier.name]
    for own, weight_grad, later in zip(backward, weight_grads, backward[1:], strict=False):
        own.inputs.append(later.name)
        weight_grad.inputs.append(later.name)
    pairs = zip(reversed(backward), reversed(weight_grads), strict=True)
    gradients = [op for own, weight_grad in pairs for op in ([own, weight_grad] if weight_grad.seconds else [own])]
    profile = Profile(batch_size=training.batch_size)
    return GraphFile(source=source_of(layers.decoder), profile=profile, ops=forward + gradients)


def _gradient_of(op: FileOp, phase: Phase, seconds: float, output_bytes: float) -> FileOp:
    gradient = FileOp(name=f"{op.name}/{phase}", seconds=seconds, type=op.type, phase=phase, inputs=[op.name])
    gradient.layer, gradient.colocate, gradient.output_bytes = op.layer, op.colocate, output_bytes
    return gradient

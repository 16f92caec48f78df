"""What a RunMetadata holds: the executions of one step, or the graphs of traced functions."""

import re
from typing import Any

from opweave.formats.tensorflow.runs import Execution, TfStep, name_in_graph
from opweave.formats.tensorflow.tensors import TfTensor, shape_from

_CALL = re.compile(r"(\w++)\((.*)\)")


def step_from(run_metadata: Any) -> TfStep:
    step = TfStep()
    for device in run_metadata.step_stats.dev_stats:
        for stats in device.node_stats:
            name, _, op = name_in_graph(stats.node_name).partition(":")  # A kernel is named `node:Op`.
            call = _CALL.match(stats.timeline_label.partition(" = ")[2])  # The label reads `node = Op(a, b)`.
            inputs = name_in_graph(call[2]).split(", ") if call and call[2] else []
            duration_us = stats.all_end_rel_nanos / 1000 or stats.all_end_rel_micros
            op = call[1] if call else op.partition("#")[0]
            step.executions.append(Execution(device.device, name, op, stats.all_start_micros, duration_us, inputs))
            for output in stats.output:
                tensor = output.tensor_description
                from_shape = TfTensor(shape_from(tensor.shape), tensor.dtype % 100).size_bytes
                step.output_bytes[name, output.slot] = from_shape or tensor.allocation_description.requested_bytes
    return step


def graphs_in(run_metadata: Any) -> list[Any]:
    graphs = [function.pre_optimization_graph for function in run_metadata.function_graphs]
    return [graph for graph in graphs if graph.node]

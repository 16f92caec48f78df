"""Records a function and its backward pass, and runs programs on the executor with no tracing, search or self-check."""

import types
from collections import defaultdict

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from opweave.capture.dependencies import graph_of
from opweave.capture.record.recorder import CPU
from opweave.capture.record.recording import Recording
from opweave.core.plan import Plan
from opweave.core.topology import Topology
from opweave.ir.program import Place
from opweave.rewrites.loops.fusion import generate_loops
from opweave.runtime.cpu.executor import LoadedPlan, LoadedProgram


def record(function, tensors):
    """Returns the program, its inputs, and eager's outputs and gradients."""

    def run_recorded(recorder, leaves):
        recorder.move_to(Place())
        with recorder:
            return [item for item in tree_flatten(function(*leaves))[0] if torch.is_tensor(item)]

    traced = types.SimpleNamespace(device=CPU, names=[""] * len(tensors), run_recorded=run_recorded)
    traced.output_nodes, traced.places = defaultdict(int), {0: Place()}
    traced.tensors, traced.with_tensors = lambda args: args, lambda _, leaves: leaves
    copies = [tensor.detach().clone() for tensor in tensors]
    pairs = zip(copies, tensors, strict=True)
    recording = Recording(traced, [nn.Parameter(copy) if tensor.requires_grad else copy for copy, tensor in pairs])
    generator = torch.Generator().manual_seed(0)
    seeds = {
        position: torch.randn(output.shape, dtype=output.dtype, generator=generator)
        for position, output in enumerate(recording.outputs)
        if output.requires_grad
    }
    gradients = recording.backward(seeds) if seeds else {}
    if recording.problem:
        return None
    return recording.capture().program, [*tensors, *seeds.values()], [*recording.outputs, *gradients.values()]


def run_in_order(program, inputs, kernels=None):
    """`kernels` has one for each instruction; by default its own."""
    choices = [[kernel] for kernel in kernels or (item.op for item in program.instructions)]
    graph, topology = graph_of(program, [1] * len(choices), gate_backward=False), Topology.flat(2)
    plan = Plan(tuple(range(len(choices))), (topology.whole,) * len(choices), "serial")
    loaded = LoadedPlan(LoadedProgram(program, choices), graph, plan, [0] * len(choices), topology)
    return loaded.run([tensor.detach().clone() for tensor in inputs], interruptible=False)


def in_a_loop(operator, *tensors, arguments=()):
    """Its one result, from generated code."""
    tensors = [tensor.clone() for tensor in tensors]
    program = generate_loops(record(lambda *own: operator(*own, *arguments), tensors)[0])
    assert [item.op for item in program.instructions] == [torch.ops.opweave.loop.default]
    (result,) = run_in_order(program, tensors)
    return result

"""Finds the program for a micro-batch without running it.

Dynamo checks its guards and builds the result of `loss_fn` as usual, but the graph gives it empty tensors, to be filled
in when the ranks have done the work. A new shape is recorded and profiled by dry runs, which change nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from opweave.capture.dynamo import WATCHED, CompiledLoss, UncapturableError, is_backward_watched, loss_position
from opweave.capture.guards import FROZEN_PYTHON_GENERATOR, freezes_python_generator, tighten_guards
from opweave.capture.loss import loss_of
from opweave.capture.program import Ref
from opweave.capture.recording import Capture, Recording
from opweave.capture.traced import TracedGraph
from opweave.core.errors import OpweaveError
from opweave.step.catalogue import Catalogue, Shape
from opweave.step.results import check_loss

Prepare = Callable[[Capture, list[torch.Tensor], list[torch.Tensor] | None], Any]


@dataclass
class Traced:
    prepared: Any  # What `prepare` made of its program.
    inputs: list[torch.Tensor]
    outputs: list[tuple[Ref, torch.Tensor]]  # To be filled in.
    result: Any = None


@dataclass
class _Graph:
    traced: TracedGraph
    loss_position: int
    shapes: Catalogue = field(init=False)

    def __post_init__(self) -> None:
        self.shapes = Catalogue(self.traced)


class Tracer:
    def __init__(
        self, model: torch.nn.Module, loss_fn: Callable[..., Any], make_whole: Callable[[], None], prepare: Prepare
    ) -> None:
        """`prepare(capture, inputs, scratch)` is called once for each shape; `scratch` are inputs for dry runs."""
        self._model, self._loss_fn, self._make_whole, self._prepare = model, loss_fn, make_whole, prepare
        self._compiled = CompiledLoss(self._compile, whole=True)
        self._graphs: list[_Graph] = []
        self._latest: Traced | None = None

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Traced:
        if is_backward_watched():
            raise UncapturableError(WATCHED)
        self._latest = None
        result = self._compiled(self._loss_fn, self._model, args, kwargs)
        traced, self._latest = self._latest, None
        if traced is None:
            check_loss(loss_of(result))
            raise OpweaveError("loss_fn computes nothing.")
        traced.result = result
        return traced

    def close(self) -> None:
        for graph in self._graphs:
            graph.shapes.clear()
        self._compiled.close()
        del self._model, self._loss_fn, self._make_whole, self._prepare  # Dynamo never lets go of a backend.

    def _compile(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        if freezes_python_generator():
            raise UncapturableError(FROZEN_PYTHON_GENERATOR)
        tighten_guards(module)
        traced, position = TracedGraph(module), loss_position(module)
        if traced.problem or position is None:
            raise UncapturableError(traced.problem or "loss_fn returns no loss")
        self._graphs.append(_Graph(traced, position))
        return partial(self._stand_in, self._graphs[-1])

    def _stand_in(self, graph: _Graph, *args: Any) -> list[Any]:
        signature, inputs = graph.traced.signature(args), graph.traced.tensors(args)
        shape, scratch = graph.shapes.find(signature, args), None
        if shape is None:
            self._make_whole()
            buffers = set(map(id, self._model.buffers()))
            scratch = [
                tensor.detach().clone().requires_grad_(tensor.requires_grad)
                if number in graph.traced.mutated or id(tensor) in buffers
                else tensor
                for number, tensor in enumerate(inputs)
            ]
            graph.shapes.keep(signature, _record(graph, graph.traced.with_tensors(args, scratch)))
            shape = graph.shapes.table.entries[signature]
        return self._outputs(shape, inputs, scratch)

    def _outputs(self, shape: Shape, inputs: list[torch.Tensor], scratch: list[torch.Tensor] | None) -> list[Any]:
        if shape.capture is None:
            raise UncapturableError(shape.problem)
        if shape.across_ranks is None:
            shape.across_ranks = self._prepare(shape.capture, inputs, scratch)
        self._latest = traced = Traced(shape.across_ranks, inputs, [])
        traced.outputs = [
            (ref, torch.empty(ref.sizes, dtype=ref.dtype, device="cpu"))
            for ref in shape.capture.outputs
            if type(ref) is Ref
        ]
        return shape.capture.unpack_outputs(tensor for _, tensor in traced.outputs)


def _record(graph: _Graph, args: Sequence[Any]) -> Capture:
    with torch.random.fork_rng(devices=[]):
        recording = Recording(graph.traced, args)
        check_loss(loss := recording.outputs[graph.loss_position])
        recording.backward({graph.loss_position: torch.ones_like(loss)})
    if recording.problem:
        raise UncapturableError(recording.problem)
    return recording.capture()

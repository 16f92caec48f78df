"""The way through Dynamo for a function that is captured as one graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule

from opweave.capture.dynamo.entrance import CompiledLoss, MayTrace, loss_position
from opweave.capture.dynamo.guards import guarded_graph
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.dynamo.undo import undoing
from opweave.capture.errors import UncapturableError
from opweave.capture.record.recorder import CPU

Order = TypeVar("Order")
Answer = TypeVar("Answer")
# Stands in for one of Dynamo's graphs: from its inputs to its outputs, with an order for it and an answer from it.
GraphRunner = Callable[[Sequence[Any], Order], tuple[Sequence[Any], Answer]]


class FrontEnd(Generic[Order, Answer]):
    """Dynamo checks its guards, picks a graph and builds the function's result. This carries things past it."""

    def __init__(
        self,
        runner_for: Callable[[TracedGraph, int], GraphRunner[Order, Answer]],
        device: torch.device = CPU,
        numbers_are_inputs: bool = False,
        undoes: Callable[[GraphModule], bool] = lambda _: False,
        may_trace: MayTrace | None = None,
    ) -> None:
        """`runner_for` gets each new graph, and which output is the loss. It may raise `UncapturableError`.

        A call raises `UndoneError` only for the graphs that `undoes` accepts.
        """
        self._runner_for, self._device, self._numbers_are_inputs = runner_for, device, numbers_are_inputs
        self._undoes = undoes
        self._compiled = CompiledLoss(self._compile, whole=True, may_trace=may_trace)
        self._order: Any = None
        self._answer: Answer | None = None

    def call(
        self, loss_fn: Callable[..., Any], model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], order: Order
    ) -> tuple[Any, Answer | None]:
        """The answer is None if the function computed no loss."""
        self._order = order
        try:
            return self._compiled(loss_fn, model, args, kwargs), self._answer
        finally:
            self._order = self._answer = None

    def close(self) -> None:
        self._compiled.close()
        del self._runner_for, self._undoes  # A cycle would keep the model until the next collection.

    def _compile(self, module: GraphModule, _: list[Any]) -> Callable[..., Any]:
        if self._undoes(module):
            return undoing(module)(self._runnable(module))
        return self._runnable(module)

    def _runnable(self, module: GraphModule) -> Callable[..., Any]:
        host_code = HostCode(module) if self._numbers_are_inputs else None
        traced = guarded_graph(host_code.module if host_code else module, self._device)
        if traced.reads_data:
            raise UncapturableError(traced.reads_data)
        run = traced.module.forward
        if (position := loss_position(traced.module)) is not None:
            run = partial(self._run_graph, self._runner_for(traced, position))
        return host_code.around(run) if host_code else run

    def _run_graph(self, run: GraphRunner[Order, Answer], *inputs: Any) -> Sequence[Any]:
        outputs, self._answer = run(inputs, self._order)
        return outputs

"""Finds the program for a micro-batch without running it.

Dynamo checks its guards and builds the result of `loss_fn` as usual, but the graph gives it empty tensors, to be filled
in when the ranks have done the work. A new shape is recorded and profiled by dry runs, which change nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.capture.dynamo.entrance import WATCHED, CompiledLoss, is_backward_watched, loss_position
from opweave.capture.dynamo.guards import guarded_graph
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.loss import loss_of
from opweave.capture.record.hollow import HollowRecorder
from opweave.capture.record.recorder import scratch_for
from opweave.capture.record.recording import Capture, dry_passes
from opweave.core.errors import OpweaveError
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.ir.program import Ref
from opweave.jit.program_cache import ProgramCache
from opweave.runtime.cpu.executor import in_recycled_memory
from opweave.runtime.results import check_loss

# Called once for each shape, with its inputs; and with inputs for dry runs, if it has just been recorded.
Prepare = Callable[[Capture, list[torch.Tensor], list[torch.Tensor] | None], Any]


class StandInTracer:
    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[..., Any],
        before_recording: Callable[[], None],
        prepare: Prepare,
    ) -> None:
        self._model, self._loss_fn = model, loss_fn
        self._before_recording, self._prepare = before_recording, prepare
        self._compiled = CompiledLoss(self._add_graph)
        self._caches: list[ProgramCache] = []
        self._trains = False  # Of the current call, as is the next.
        self._pending: list[PendingCall] = []

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool) -> PendingCall:
        if is_backward_watched():
            raise UncapturableError(WATCHED)
        self._trains, self._pending = trains, []
        result = self._compiled(self._loss_fn, self._model, args, kwargs)
        if not self._pending:
            check_loss(loss_of(result))
            raise OpweaveError("loss_fn computes nothing.")
        pending = self._pending.pop()
        pending.result = result
        return pending

    def close(self) -> None:
        for cache in self._caches:
            cache.clear()
        self._compiled.close()
        del self._model, self._loss_fn, self._before_recording, self._prepare  # Dynamo never lets go of a backend.

    def _add_graph(self, module: torch.fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        traced = guarded_graph(module)
        if traced.reads_data:
            raise UncapturableError(traced.reads_data)
        if (position := loss_position(module)) is None:
            return module.forward
        if traced.problem:
            raise UncapturableError(traced.problem)
        caches = {trains: ProgramCache(traced) for trains in (True, False)}
        self._caches += caches.values()
        return partial(self._stand_in, traced, position, caches)

    def _stand_in(
        self, traced: TracedGraph, loss_position: int, caches: Mapping[bool, ProgramCache], *args: Any
    ) -> list[Any]:
        trains, cache = self._trains, caches[self._trains]
        signature, inputs = traced.signature(args), traced.tensors(args)
        entry, scratch = cache.find(signature, args), None
        if entry is None:
            self._before_recording()
            with in_recycled_memory(), private_draws():
                entry = cache.keep(
                    signature, dry_passes(traced, args, loss_position if trains else None, HollowRecorder())
                )
            scratch = scratch_for(inputs, traced.mutated)
        if (capture := entry.capture) is None:
            raise UncapturableError(entry.problem)
        if trains:
            check_loss(_outline_of_loss(capture, loss_position))
        if entry.across_ranks is None:
            entry.across_ranks = self._prepare(capture, inputs, scratch)
        refs = [output for output in capture.outputs if type(output) is Ref]
        empties = [torch.empty(ref.sizes, dtype=ref.dtype, device="cpu") for ref in refs]
        self._pending.append(PendingCall(entry.across_ranks, inputs, list(zip(refs, empties, strict=True))))
        return capture.unpack_outputs(iter(empties))


def _outline_of_loss(capture: Capture, position: int) -> torch.Tensor:
    ref = capture.outputs[position]
    return torch.empty(ref.sizes, dtype=ref.dtype, device="cpu", requires_grad=capture.differentiable[position])

"""Finds the program for a micro-batch without running it.

Dynamo checks its guards and builds the result of `loss_fn` as usual, but the graph gives it empty tensors, to be filled
in when the ranks have done the work. A new shape is recorded and profiled by dry runs, which change nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opweave.api.front_end import FrontEnd, GraphRunner
from opweave.capture.dynamo.entrance import WATCHED, is_backward_watched
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.loss import loss_of
from opweave.capture.record.hollow import hollow_capture, scratch_for
from opweave.capture.record.recording import Capture
from opweave.core.errors import OpweaveError
from opweave.distributed.local import PendingCall, Prepare
from opweave.ir.program import Ref
from opweave.jit.program_cache import ProgramCache
from opweave.runtime.cpu.executor import in_recycled_memory
from opweave.runtime.eager import EagerRunner
from opweave.runtime.results import check_loss


class StandInTracer:
    def __init__(self, eager: EagerRunner, before_recording: Callable[[], None], prepare: Prepare) -> None:
        self._model, self._loss_fn = eager.model, eager.loss_fn
        self._before_recording, self._prepare = before_recording, prepare
        self._front_end = FrontEnd(self._add_graph)
        self._caches: list[ProgramCache] = []

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool) -> PendingCall:
        if is_backward_watched():
            raise UncapturableError(WATCHED)
        result, pending = self._front_end.call(self._loss_fn, self._model, args, kwargs, trains)
        if pending is None:
            check_loss(loss_of(result))
            raise OpweaveError("loss_fn computes nothing.")
        pending.result = result
        return pending

    def close(self) -> None:
        for cache in self._caches:
            cache.clear()
        self._front_end.close()
        del self._model, self._loss_fn, self._before_recording, self._prepare  # Dynamo never lets go of a backend.

    def _add_graph(self, traced: TracedGraph, loss_position: int) -> GraphRunner[bool, PendingCall]:
        if traced.problem:
            raise UncapturableError(traced.problem)
        caches = {trains: ProgramCache(traced) for trains in (True, False)}
        self._caches += caches.values()
        return partial(self._stand_in, traced, loss_position, caches)

    def _stand_in(
        self,
        traced: TracedGraph,
        loss_position: int,
        caches: Mapping[bool, ProgramCache],
        args: Sequence[Any],
        trains: bool,
    ) -> tuple[list[Any], PendingCall]:
        cache = caches[trains]
        signature, inputs = traced.signature(args), traced.tensors(args)
        entry, scratch = cache.find(signature, args), None
        if entry is None:
            self._before_recording()
            with in_recycled_memory():
                cache.keep(signature, hollow_capture(traced, args, loss_position, trains))
            entry, scratch = cache.table.entries[signature], scratch_for(traced, inputs)
        if (capture := entry.capture) is None:
            raise UncapturableError(entry.problem)
        if trains:
            check_loss(_outline_of_loss(capture, loss_position))
        if entry.across_ranks is None:
            entry.across_ranks = self._prepare(capture, inputs, scratch)
        refs = [output for output in capture.outputs if type(output) is Ref]
        empties = [torch.empty(ref.sizes, dtype=ref.dtype, device="cpu") for ref in refs]
        pending = PendingCall(entry.across_ranks, inputs, list(zip(refs, empties, strict=True)))
        return capture.unpack_outputs(iter(empties)), pending


def _outline_of_loss(capture: Capture, position: int) -> torch.Tensor:
    ref = capture.outputs[position]
    return torch.empty(ref.sizes, dtype=ref.dtype, device="cpu", requires_grad=capture.differentiable[position])

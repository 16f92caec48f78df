"""Finds the program for a micro-batch without running it.

Dynamo checks its guards and builds the result of `loss_fn` as usual, but the graph gives it empty tensors, to be filled
in when the ranks have done the work. A new shape is recorded and profiled by dry runs, which change nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from opweave.capture.dynamo import WATCHED, is_backward_watched
from opweave.capture.errors import UncapturableError
from opweave.capture.loss import loss_of
from opweave.capture.program import Ref
from opweave.capture.recording import Capture, Recording
from opweave.capture.traced import TracedGraph
from opweave.core.errors import OpweaveError
from opweave.distributed.local import PendingCall, Prepare
from opweave.runtime.eager import EagerRunner
from opweave.runtime.results import check_loss
from opweave.step.front_end import FrontEnd, GraphRunner
from opweave.step.program_cache import ProgramCache


class StandInTracer:
    def __init__(self, eager: EagerRunner, make_whole: Callable[[], None], prepare: Prepare) -> None:
        self._model, self._loss_fn = eager.model, eager.loss_fn
        self._make_whole, self._prepare = make_whole, prepare
        self._front_end = FrontEnd(self._add_graph)
        self._caches: list[ProgramCache] = []

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PendingCall:
        if is_backward_watched():
            raise UncapturableError(WATCHED)
        result, pending = self._front_end.call(self._loss_fn, self._model, args, kwargs, None)
        if pending is None:
            check_loss(loss_of(result))
            raise OpweaveError("loss_fn computes nothing.")
        pending.result = result
        return pending

    def close(self) -> None:
        for cache in self._caches:
            cache.clear()
        self._front_end.close()
        del self._model, self._loss_fn, self._make_whole, self._prepare  # Dynamo never lets go of a backend.

    def _add_graph(self, traced: TracedGraph, loss_position: int) -> GraphRunner[None, PendingCall]:
        if traced.problem:
            raise UncapturableError(traced.problem)
        self._caches.append(ProgramCache(traced))
        return partial(self._stand_in, traced, loss_position, self._caches[-1])

    def _stand_in(
        self, traced: TracedGraph, loss_position: int, cache: ProgramCache, args: Sequence[Any], _: None
    ) -> tuple[list[Any], PendingCall]:
        signature, inputs = traced.signature(args), traced.tensors(args)
        entry, scratch = cache.find(signature, args), None
        if entry is None:
            self._make_whole()
            scratch = self._scratch_for(traced, inputs)
            cache.keep(signature, _record(traced, loss_position, traced.with_tensors(args, scratch)))
            entry = cache.table.entries[signature]
        if (capture := entry.capture) is None:
            raise UncapturableError(entry.problem)
        if entry.across_ranks is None:
            entry.across_ranks = self._prepare(capture, inputs, scratch)
        refs = [output for output in capture.outputs if type(output) is Ref]
        empties = [torch.empty(ref.sizes, dtype=ref.dtype, device="cpu") for ref in refs]
        pending = PendingCall(entry.across_ranks, inputs, list(zip(refs, empties, strict=True)))
        return capture.unpack_outputs(iter(empties)), pending

    def _scratch_for(self, traced: TracedGraph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs, with a copy of each that a run may change."""
        buffers = set(map(id, self._model.buffers()))
        return [
            tensor.detach().clone().requires_grad_(tensor.requires_grad)
            if number in traced.mutated or id(tensor) in buffers
            else tensor
            for number, tensor in enumerate(inputs)
        ]


def _record(traced: TracedGraph, loss_position: int, args: Sequence[Any]) -> Capture:
    with torch.random.fork_rng(devices=[]):
        recording = Recording(traced, args)
        check_loss(loss := recording.outputs[loss_position])
        recording.backward({loss_position: torch.ones_like(loss)})
    if recording.problem:
        raise UncapturableError(recording.problem)
    return recording.capture()

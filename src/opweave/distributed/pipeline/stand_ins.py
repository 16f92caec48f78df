"""Finds the program for a micro-batch without running it.

Dynamo checks its guards and builds the result of `loss_fn` as usual, but the graph gives it empty tensors, to be filled
in when the ranks have done the work. A new shape is recorded and profiled by dry runs, which change nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.capture.dynamo.analysis import analyse
from opweave.capture.dynamo.entrance import CompiledLoss, loss_position
from opweave.capture.dynamo.thread_state import WATCHED, is_backward_watched
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.loss import loss_of
from opweave.capture.record.hollow import HollowRecorder
from opweave.capture.record.recorder import scratch_for
from opweave.capture.record.recording import Capture, dry_passes, rerecord
from opweave.core.errors import OpweaveError
from opweave.distributed.pipeline.pending_call import PendingCall
from opweave.ir.program import Ref
from opweave.jit.audit.passes_audit import PassesAudit
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.jit.program_cache import CacheEntry
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import in_recycled_memory
from opweave.runtime.results import check_loss

# Called once for each shape, with its inputs; and with inputs for dry runs, if it has just been recorded.
Prepare = Callable[[Capture, list[torch.Tensor], list[torch.Tensor] | None], Any]
_NOT_AUDITED = "no rank holds the whole model, so eager cannot run"


class StandInTracer:
    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: Callable[..., Any],
        context: StepContext,
        before_recording: Callable[[], None],
        prepare: Prepare,
        holds_the_model: Callable[[], bool],
    ) -> None:
        self._model, self._loss_fn, self._context = model, loss_fn, context
        self.before_recording, self.prepare = before_recording, prepare
        self._holds_the_model = holds_the_model
        self._compiled = CompiledLoss(self._add_graph)
        self._graphs: list[_StandInGraph] = []
        self._trains = False  # Of the current call, as is the next.
        self.pending: list[PendingCall] = []

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool) -> PendingCall:
        if is_backward_watched():
            raise UncapturableError(WATCHED)
        self._trains, self.pending = trains, []
        result = self._compiled(self._loss_fn, self._model, args, kwargs)
        if not self.pending:
            check_loss(loss_of(result))
            raise OpweaveError("loss_fn computes nothing.")
        pending = self.pending.pop()
        pending.result = result
        return pending

    def close(self) -> None:
        for graph in self._graphs:
            graph.close()
        self._compiled.close()
        # Dynamo never lets go of a backend.
        del self._model, self._loss_fn, self.before_recording, self.prepare, self._holds_the_model

    def _add_graph(self, module: torch.fx.GraphModule, _: list[Any]) -> Callable[..., Any]:
        analysis = analyse(module, numbers_are_inputs=False)
        traced = analysis.traced
        if traced.reads_data:
            raise UncapturableError(traced.reads_data)
        if (position := loss_position(module)) is None:
            analysis.detour.is_open = False
            return module.forward
        if traced.problem:
            raise UncapturableError(traced.problem)
        audit = PassesAudit(analysis, self._context, lambda: "" if self._holds_the_model() else _NOT_AUDITED)
        training, evaluation = (_StandInGraph(self, traced, self._context, loss) for loss in (position, None))
        self._graphs += [training, evaluation]

        def run(*args: Any) -> Outputs:
            graph = training if self._trains else evaluation
            return audit.run_graph(graph, graph.record_for_audit, args)

        return run


class _StandInGraph(CapturedGraph):
    def __init__(self, tracer: StandInTracer, traced: TracedGraph, context: StepContext, loss: int | None) -> None:
        """`loss` is its position among the outputs. An evaluation has none."""
        super().__init__(traced, context, None, rerecord)
        self._tracer, self._loss_position = tracer, loss
        self._audited: dict[Signature, Capture] = {}  # Until the real call takes it.

    def _should_record(self, signature: Signature) -> bool:
        return True

    def record_for_audit(self, args: Sequence[Any]) -> Capture:
        capture = self._audited[self.traced.signature(args)] = self._dry_capture(args)
        return capture

    def _dry_capture(self, args: Sequence[Any]) -> Capture:
        with in_recycled_memory(), private_draws():
            return dry_passes(self.traced, args, self._loss_position, HollowRecorder())

    def _record(self, signature: Signature, args: Sequence[Any]) -> Outputs:
        self._tracer.before_recording()
        capture = self._audited.pop(signature, None) or self._dry_capture(args)
        scratch = scratch_for(self.traced.tensors(args), self.traced.mutated)
        return self._stand_in(self.cache.keep(signature, capture), capture, args, scratch)

    def _run_program(self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]) -> Outputs:
        return self._stand_in(entry, capture, args, None)

    def _run_without_program(self, args: Sequence[Any], problem: str) -> Outputs:
        raise UncapturableError(problem)

    def _stand_in(
        self, entry: CacheEntry, capture: Capture, args: Sequence[Any], scratch: list[torch.Tensor] | None
    ) -> Outputs:
        inputs = self.traced.tensors(args)
        if (position := self._loss_position) is not None:
            check_loss(_empty(capture.outputs[position]).requires_grad_(capture.differentiable[position]))
        if entry.across_ranks is None:
            entry.across_ranks = self._tracer.prepare(capture, inputs, scratch)
        outputs = [(output, _empty(output)) for output in capture.outputs if type(output) is Ref]
        self._tracer.pending.append(PendingCall(entry.across_ranks, inputs, outputs))
        return capture.unpack_outputs(tensor for _, tensor in outputs)


def _empty(ref: Ref) -> torch.Tensor:
    return torch.empty(ref.sizes, dtype=ref.dtype, device="cpu")

"""The audit of a graph whose passes are spread over ranks. It needs a rank that still holds the whole model.

The ranks make the real call together, so here the user's function runs dry as well: on a private generator, with its
writes and its changes to Python's objects taken back. Each gradient is sketched and dropped as soon as it is ready.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from opweave.capture.draws import private_draws
from opweave.capture.dynamo.analysis import GraphAnalysis
from opweave.capture.dynamo.detour import FrameCall
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.errors import UncapturableError
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.record.recorder import scratch_for
from opweave.capture.record.recording import Capture
from opweave.jit.audit.audit import CUSTOM_OPERATOR, mismatch_reason
from opweave.jit.audit.dry_call import BEYOND_THE_LIMIT, DryCall, PostponedError, UnauditableError
from opweave.jit.audit.python_effects import ObjectsBefore, can_be_taken_back
from opweave.jit.audit.rehearsal import ProgramRehearsal
from opweave.jit.audit.sketches import Sketch
from opweave.jit.captured_graph import CapturedGraph, Outputs
from opweave.rewrites.recomputation import ordinary_peak_bytes
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.executor import in_recycled_memory

_LASTING_EFFECTS = "it changes an object that cannot be restored, so the change would happen twice"
_FAILED = "its first call failed"


class _PassesRehearsal(ProgramRehearsal):
    def __init__(self, capture: Capture, traced: TracedGraph, args: Sequence[Any]) -> None:
        super().__init__(capture, traced, args, None)
        self._unchanged = scratch_for(self._tensors, traced.mutated)
        self._eager_gradients: dict[int, Sketch] = {}

    def differentiate(self, loss: torch.Tensor) -> None:
        """As `loss.backward()`, but no `.grad` changes."""
        leaves = {position: tensor for position, tensor in enumerate(self._tensors) if tensor.requires_grad}
        hooks = [leaf.register_hook(partial(self._sketch_and_drop, position)) for position, leaf in leaves.items()]
        try:
            torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()

    def _sketch_and_drop(self, position: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.is_sparse:
            return None
        self._eager_gradients[position] = Sketch.of(gradient)
        return gradient.new_zeros(()).expand_as(gradient)

    def _eager_gradient(self, position: int) -> Sketch | None:
        return self._eager_gradients.get(position)

    def restore_tensors(self) -> None:
        for tensor, unchanged in zip(self._tensors, self._unchanged, strict=True):
            if tensor.data_ptr() != unchanged.data_ptr() and not tensor.equal(unchanged):
                tensor.data.copy_(unchanged)


class PassesAudit:
    """It takes the first call of a `CompiledLoss` frame. After a mismatch every call raises `UncapturableError`."""

    def __init__(self, analysis: GraphAnalysis, context: StepContext, why_eager_cannot_run: Callable[[], str]) -> None:
        self._traced, self._host_code, self._names = analysis.traced, analysis.host_code, analysis.names
        self._touched, self._context, self._why_eager_cannot_run = analysis.touched, context, why_eager_cannot_run
        analysis.detour.handler = weakref.ref(self)
        self._dry: DryCall | None = None
        self._rehearsal: _PassesRehearsal | None = None
        self._mismatch: str | None = None

    def run_graph(self, graph: CapturedGraph, record: Callable[[Sequence[Any]], Capture], args: Any) -> Outputs:
        """`record` gives the graph's program, and changes nothing."""
        if self._mismatch:
            raise UncapturableError(self._mismatch)
        if self._dry is None:
            return graph.run(args)
        return self._dry.rehearse(graph, self._host_code, args, partial(self._rehearse, record(args)))

    def _rehearse(self, capture: Capture, args: Sequence[Any]) -> ProgramRehearsal:
        limit_bytes = self._context.settings.memory_limit_bytes
        if limit_bytes and ordinary_peak_bytes(capture.program) > limit_bytes:
            raise UnauditableError(BEYOND_THE_LIMIT)
        if not are_plain_leaves([tensor for tensor in self._traced.tensors(args) if tensor.requires_grad]):
            raise UnauditableError  # Such a step runs eagerly, and says why.
        self._rehearsal = _PassesRehearsal(capture, self._traced, args)
        return self._rehearsal

    def __call__(self, call: FrameCall) -> Any:
        call.detour.is_open = False
        try:
            self._audit(call)
        except UnauditableError as error:
            if str(error):
                self._context.audits.skip(str(error))
        finally:
            self._touched = self._dry = self._rehearsal = None
        return call.run_captured()

    def _audit(self, call: FrameCall) -> None:
        touched = self._touched or []
        if reason := self._why_eager_cannot_run() or (self._traced.has_custom_operators and CUSTOM_OPERATOR):
            raise UnauditableError(reason)
        if not can_be_taken_back(touched):
            raise UnauditableError(_LASTING_EFFECTS)
        self._dry = dry = DryCall(touched, self._names, graph_count=1)
        with suppress(PostponedError):
            dry.run(call)
        if (rehearsal := self._rehearsal) is None:  # The real call raises the error, on every rank.
            raise UnauditableError(_FAILED)
        objects, difference = ObjectsBefore(touched), None
        try:
            difference = self._difference_from_eager(call, dry, rehearsal)
        finally:
            rehearsal.restore_tensors()
            objects.restore(dry.appended, even_unforeseen_changes=difference is not None)
        if difference:
            self._context.audits.mismatches.append(difference)
            self._mismatch = mismatch_reason(difference)
        else:
            self._context.audits.passed += 1

    def _difference_from_eager(self, call: FrameCall, dry: DryCall, rehearsal: _PassesRehearsal) -> str | None:
        with in_recycled_memory(), private_draws(torch.get_rng_state()):
            try:
                result = _, loss = call.run_original()
                if loss is not None and loss.requires_grad:
                    rehearsal.differentiate(loss)
            except Exception as error:
                if dry.error:
                    raise UnauditableError(_FAILED) from None
                return f"only your function raised {type(error).__name__}"
            return dry.difference_at_end(result)

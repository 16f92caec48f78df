"""A function's graph whose program ends with the backward pass. Python delivers the gradients and runs the rest.

That is how hooks on weights, sparse gradients and a parallel strategy come between the backward pass and the update.
"""

import time
from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.dynamo import effects
from opweave.capture.dynamo.backward_cut import BackwardCut, cut_round_backward
from opweave.capture.dynamo.traced import Signature, TracedGraph
from opweave.capture.dynamo.undo import UndoneError
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.record.hook_order import in_hook_order
from opweave.capture.record.recorder import Recorder
from opweave.capture.record.recording import Capture, Recording, dry_passes, rerecord
from opweave.jit.captured_graph import Outputs
from opweave.jit.program_cache import CacheEntry
from opweave.jit.program_graph import ProgramGraph
from opweave.jit.spent import as_spent
from opweave.runtime.context import StepContext
from opweave.runtime.cpu.runner import CpuRunner
from opweave.runtime.updates import deliver_gradients, step_optimizers


class _Steps:
    """Takes the place of `effects.step`, and counts who has updated how many parameters."""

    def __init__(self, with_kernel: bool) -> None:
        self._with_kernel = with_kernel
        self.by_kernel = self.by_optimizer = 0

    def step(self, key: int, _: effects.Tensors, settings: Sequence[effects.Setting]) -> None:
        optimizers = [effects.optimizers[key]]
        by_kernel, by_optimizer = effects.with_settings(settings, step_optimizers, optimizers, self._with_kernel)
        self.by_kernel += by_kernel
        self.by_optimizer += by_optimizer


class GradientGraph(ProgramGraph):
    def __init__(
        self,
        source: TracedGraph,
        cut: BackwardCut,
        steps: _Steps,
        context: StepContext,
        graph_break: str | None,
        is_whole: bool,
    ) -> None:
        super().__init__(source.with_forward_only(cut.forward), context, graph_break, is_whole, rerecord)
        self._source, self.cut, self._steps = source, cut, steps
        self._loss_position = len(self.traced.output_nodes) - 1

    @classmethod
    def of(
        cls, source: TracedGraph, context: StepContext, graph_break: str | None, is_whole: bool
    ) -> "GradientGraph | None":
        steps = _Steps(with_kernel=context.gpu is None)

        def step(*args: Any) -> None:  # FX calls only functions.
            steps.step(*args)

        cut = cut_round_backward(source.module, {effects.step: step})
        return cut and cls(source, cut, steps, context, graph_break, is_whole)

    @property
    def eager_ops(self) -> int:
        return super().eager_ops + self._steps.by_optimizer

    def run_in_place_of(self, args: Sequence[Any]) -> Outputs:
        self.begin_call()
        self._steps.by_kernel = self._steps.by_optimizer = 0
        for position in self.cut.cleared:
            args[position].grad = None
        outputs = self.run(args)
        self.returned_at = time.perf_counter()
        return outputs

    def _run_graph(self, args: Sequence[Any]) -> Outputs:
        if self.is_whole:
            raise UndoneError
        return self._source.run(args)

    def _dry_capture(self, args: Sequence[Any], recorder: Recorder) -> Capture:
        return dry_passes(self.traced, args, self._loss_position, recorder, self.detaches)

    def _eager_passes(self, capture: Capture, args: Sequence[Any]) -> tuple[Outputs, dict[int, torch.Tensor]]:
        outputs, tensors = self.traced.run(args), self.traced.tensors(args)
        found = torch.autograd.grad(outputs[-1], [tensors[position] for position in capture.gradient_positions])
        return outputs, dict(zip(capture.gradient_positions, found, strict=True))

    def _record(self, signature: Signature, args: Sequence[Any]) -> Outputs:
        recording = Recording(self.traced, args)
        gradients = recording.backward({self._loss_position: torch.ones_like(recording.outputs[-1])})
        if not self.detaches:
            recording.refuse_live_outputs()
        if recording.problem:
            self.retire(signature, recording.problem)
        else:
            self.cache.keep(signature, recording.capture())
        tensors = in_hook_order(self.traced.tensors(args), recording.hook_order)
        deliver_gradients([tensors[position] for position in gradients], list(gradients.values()))
        outputs = [output.detach() if isinstance(output, torch.Tensor) else output for output in recording.outputs]
        return self._run_rest(args, outputs, recording.differentiable)

    def _run_program(self, signature: Signature, entry: CacheEntry, capture: Capture, args: Sequence[Any]) -> Outputs:
        tensors, seed = self.traced.tensors(args), capture.program.inputs[-1]
        inputs = [*tensors, torch.ones(seed.sizes, dtype=seed.dtype, device=self.traced.device)]
        if (runner := self._runner_for(entry, capture, inputs, args)) is None:
            return self._run_eagerly(args)
        trial, began = runner.trial, time.perf_counter()
        with self.context.shield as shield:
            shield.hold()
            if not (isinstance(runner, CpuRunner) and (outputs := self._run_interleaved(runner, capture, inputs))):
                results = iter(runner.run(trial, inputs, shield.would_raise))
                runner.finished(trial, time.perf_counter() - began)
                outputs = capture.unpack_outputs(results)
                ordered = in_hook_order(tensors, capture.hook_order)
                leaves = [ordered[position] for position in capture.gradient_positions]
                deliver_gradients(leaves, capture.unpack_gradients(results))
            outputs = self._run_rest(args, outputs, capture.differentiable)
        self.scheduled_ops += self._steps.by_kernel
        return outputs

    def _run_interleaved(self, runner: CpuRunner, capture: Capture, inputs: Sequence[torch.Tensor]) -> Outputs | None:
        if (interleaver := self.context.interleaver) is None:
            return None
        are_plain = are_plain_leaves([inputs[position] for position in capture.gradient_positions])
        if runner.winner and are_plain and (outputs := interleaver.run_in_pieces(runner, capture, inputs)):
            return outputs
        interleaver.catch_up()
        return None

    def _run_rest(self, args: Sequence[Any], outputs: Outputs, have_history: Sequence[bool]) -> Outputs:
        if not self.detaches:
            outputs = [as_spent(item) if has else item for item, has in zip(outputs, have_history, strict=True)]
        return self.cut.rest.forward(*args, *outputs)  # type: ignore[no-any-return]

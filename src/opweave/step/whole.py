"""A step that Dynamo captured as one graph: forward, backward and updates run as one program."""

from collections.abc import Sequence
from typing import Any

import torch

from opweave.capture.hooks import has_gradient_hooks
from opweave.capture.recording import Capture, Recording
from opweave.capture.selfcheck.dry_run import DryRunError
from opweave.capture.traced import Signature, TracedGraph
from opweave.runtime.cpu.executor import InputsRefusedError
from opweave.search.trial import EAGER
from opweave.step.call import Call
from opweave.step.catalogue import OVERLAPPING_INPUTS, Catalogue, Shape
from opweave.step.engine import Engine
from opweave.step.results import check_loss
from opweave.step.scheduled import Scheduled, UnschedulableError
from opweave.step.tail import NO_TAIL, Tail, with_tail
from opweave.step.updates import accumulate_gradients


class WholeStep:
    def __init__(self, traced: TracedGraph, loss_position: int, engine: Engine) -> None:
        self.traced, self._loss_position, self._engine = traced, loss_position, engine
        self.shapes = Catalogue(traced)

    def run(self, args: Sequence[Any], call: Call) -> Sequence[Any]:
        """Return the graph's outputs. Unless `call.backward_done`, they are attached to an autograd graph."""
        signature = self.traced.signature(args)
        shape = self.shapes.find(signature, args)
        if shape is None:
            if self.shapes.should_record(signature):
                return self._record(signature, args, call)
        else:
            problem = shape.problem
            try:
                if shape.capture is not None:
                    return self._run_scheduled(shape, shape.capture, args, call)
            except InputsRefusedError:
                problem = OVERLAPPING_INPUTS
            except UnschedulableError as error:
                problem = self.shapes.retire(signature, str(error)).problem
            call.shield.release()
            call.scheduled, call.fell_back = None, True
            self._engine.fall_back(problem)
        call.catch_up()
        call.eager_ops += self.traced.size
        return self.traced.run(args)

    def _record(self, signature: Signature, args: Sequence[Any], call: Call) -> Sequence[Any]:
        call.catch_up()
        call.setting_up = True
        call.eager_ops += self.traced.size
        recording = Recording(self.traced, args)
        loss = recording.outputs[self._loss_position]
        check_loss(loss)
        gradients = recording.backward({self._loss_position: torch.full_like(loss, call.loss_scale)})
        if recording.problem:
            self.shapes.retire(signature, recording.problem)
            self._engine.fall_back(recording.problem)
            call.fell_back = True
        else:
            self.shapes.keep(signature, recording.capture())
        tensors = self.traced.tensors(args)
        deliver([tensors[position] for position in gradients], list(gradients.values()))
        call.backward_done = True
        return [output.detach() if isinstance(output, torch.Tensor) else output for output in recording.outputs]

    def _run_scheduled(self, shape: Shape, capture: Capture, args: Sequence[Any], call: Call) -> Sequence[Any]:
        tensors = self.traced.tensors(args)
        targets = [tensors[position] for position, _ in capture.gradients]
        plain, view = are_plain_leaves(targets), None if shape.tail_refused else call.optimizers
        tail, tail_inputs = (
            shape.tails.find(capture, targets, view, call.max_norm is not None) if view and plain else (NO_TAIL, [])
        )
        seed = capture.program.inputs[len(tensors)]
        inputs = [*tensors, torch.full(seed.sizes, call.loss_scale, dtype=seed.dtype, device="cpu"), *tail_inputs]
        try:
            scheduled = call.scheduled = self._scheduled(shape, capture, tail, inputs, call)
        except DryRunError:  # Eager raises the real error, and the next call tries again.
            return self._run_eagerly(args, call)
        trial = call.trial = scheduled.tuner.trial
        call.setting_up = not scheduled.settled
        if trial is EAGER:
            return self._run_eagerly(args, call)
        if call.interleaver and scheduled.settled and plain:
            call.shield.hold()
            if (outputs := call.interleaver.run_in_pieces(scheduled, capture, inputs)) is not None:
                call.scheduled_ops, call.backward_done = scheduled.size, True
                return outputs
        call.catch_up()
        plans = scheduled.load(trial)
        call.shield.hold()
        try:
            results = iter(plans[0].run(inputs, call.shield.would_raise))
        except InputsRefusedError:
            if tail == NO_TAIL:
                raise
            shape.tail_refused = True  # Parameters share memory, or their state is laid out differently.
            return self._run_scheduled(shape, capture, args, call)
        outputs = capture.unpack_outputs(results)
        gradients = list(capture.unpack_gradients(results).values())
        if tail == NO_TAIL:
            deliver(targets, gradients)
        else:
            accumulate_gradients(targets, gradients)
        call.grad_norm = next(results, None)
        call.updated = [tensors[position] for position, _ in tail.updates]
        call.all_updated = len(tail.updates) == len(targets)
        call.plans, call.scheduled_ops, call.backward_done = plans, scheduled.size, True
        return outputs

    def _scheduled(
        self, shape: Shape, capture: Capture, tail: Tail, inputs: list[torch.Tensor], call: Call
    ) -> Scheduled:
        def prepare(operands: Sequence[torch.Tensor] | None) -> Scheduled:
            return Scheduled(with_tail(capture, tail, call.max_norm), self._engine, operands)

        def final_inputs() -> list[torch.Tensor]:
            call.catch_up()
            return inputs

        return shape.scheduled((tail, call.max_norm), prepare, final_inputs)

    def _run_eagerly(self, args: Sequence[Any], call: Call) -> Sequence[Any]:
        call.catch_up()
        call.plain_eager = True
        call.eager_ops += self.traced.size
        return self.traced.run(args)


def are_plain_leaves(tensors: list[torch.Tensor]) -> bool:
    """Dynamo's guards miss hooks on tensors, and weights that were tied after it looked."""
    distinct = len(set(map(id, tensors))) == len(tensors)
    return distinct and all(tensor.is_leaf and not has_gradient_hooks(tensor) for tensor in tensors)


def deliver(targets: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
    if are_plain_leaves(targets):
        accumulate_gradients(targets, gradients)
        return
    with torch.autocast(targets[0].device.type, enabled=False):  # Autograd runs hooks, and an input's history.
        torch.autograd.backward(targets, gradients)

"""A step that Dynamo captured as one graph, on a GPU."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.capture.recording import Capture
from opweave.capture.traced import TracedGraph
from opweave.runtime.cpu.executor import InputsRefusedError
from opweave.runtime.cuda.device import Gpu
from opweave.step.call import Call
from opweave.step.catalogue import OVERLAPPING_INPUTS, Shape
from opweave.step.engine import Engine
from opweave.step.gpu.contest import EAGER, Contest
from opweave.step.gpu.tail import Tail, tail_for
from opweave.step.gpu.verify import FirstRun
from opweave.step.scheduled import UnschedulableError
from opweave.step.whole import WholeStep, are_plain_leaves, deliver

_MOST_PROGRAMS = 4
_TOO_MANY = f"shapes and settings beyond the first {_MOST_PROGRAMS}, since each CUDA graph keeps memory of its own"


class MismatchError(Exception):
    """A plan's first run was not eager's. The state is as it was before."""


class GpuStep(WholeStep):
    def __init__(
        self, traced: TracedGraph, loss_position: int, engine: Engine, gpu: Gpu, optimizers: Sequence[Optimizer]
    ) -> None:
        super().__init__(traced, loss_position, engine)
        self._gpu, self._optimizers = gpu, optimizers
        self.contests: dict[Hashable, tuple[Capture, Contest]] = {}
        self.ran: Contest | None = None  # In this call.

    def _run_scheduled(self, shape: Shape, capture: Capture, args: Sequence[Any], call: Call) -> Sequence[Any]:
        if any(len(parts) > 1 for _, parts in capture.gradients):
            raise UnschedulableError("it has sparse gradients")
        tensors = self.traced.tensors(args)
        targets = [tensors[position] for position, _ in capture.gradients]
        with_tail = not shape.tail_refused and are_plain_leaves(targets)
        tail, tail_inputs, steps = tail_for(capture, tensors, call) if with_tail else (Tail(), [], [])
        seed = capture.program.inputs[len(tensors)]
        inputs = [
            *tensors,
            torch.full(seed.sizes, call.loss_scale, dtype=seed.dtype, device=self._gpu.device),
            *tail_inputs,
        ]
        if (key := (id(capture), tail, _kernel_settings())) not in self.contests:
            if len(self.contests) == _MOST_PROGRAMS:
                self._engine.fallbacks[_TOO_MANY] = None
                return self._run_eagerly(args, call)
            self.contests[key] = capture, Contest(self._gpu, tail.program(capture), inputs, self._engine)
        self.ran = contest = self.contests[key][1]
        call.setting_up = not contest.settled
        contest.begin()
        if contest.arm == EAGER:
            return self._run_eagerly(args, call)
        call.shield.hold()
        try:
            if contest.arm not in contest.verified:
                self._verify(
                    contest,
                    FirstRun(
                        self._gpu, self.traced, args, capture, tail, inputs, contest.written, steps, self._optimizers
                    ),
                )
            results = iter(contest.replay().run(inputs))
        except InputsRefusedError:
            del self.contests[key]
            if not tail.buckets:
                raise UnschedulableError(OVERLAPPING_INPUTS) from None
            shape.tail_refused = True
            return self._run_scheduled(shape, capture, args, call)
        if steps:
            torch._foreach_add_(steps, 1)
        outputs = capture.unpack_outputs(results)
        deliver(targets, list(capture.unpack_gradients(results).values()))
        call.grad_norm, call.updated = next(results, None), [tensors[position] for position in tail.updated]
        call.all_updated, call.scheduled_ops, call.backward_done = len(call.updated) == len(targets), contest.size, True
        return outputs

    def _verify(self, contest: Contest, first: FirstRun) -> None:
        if any(tensor.requires_grad and not are_plain_leaves([tensor]) for tensor in first.inputs):
            raise UnschedulableError("a tensor has hooks or a history, which checking a plan would set off")
        try:
            difference = first.difference(contest.replay())
        except torch.OutOfMemoryError:
            raise UnschedulableError("there was not enough memory to compare its plan with eager") from None
        if difference:
            raise MismatchError(f"in its first run, the {contest.arm} plan differed from eager in {difference}")
        contest.verified.add(contest.arm)


def _kernel_settings() -> Hashable:
    """A CUDA graph keeps the kernels that these chose. The older flags for TF32 set the newer ones too."""
    backends = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return (
        *precisions,
        backends.cudnn.enabled,
        backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )

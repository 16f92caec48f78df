"""A step that Dynamo captured as one graph, on a GPU."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from opweave.api.whole import StepOrder, WholeGraph
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.hooks import are_plain_leaves
from opweave.capture.record.recording import Capture
from opweave.jit.program_cache import CacheEntry
from opweave.rewrites.epilogue import BoundEpilogue
from opweave.rewrites.epilogue_cuda import CudaLowering
from opweave.runtime.context import StepContext
from opweave.runtime.cuda.device import Gpu
from opweave.runtime.cuda.first_run import FirstRun
from opweave.runtime.cuda.runner import CudaRunner
from opweave.runtime.errors import InputsRefusedError, UnschedulableError
from opweave.runtime.runner import Runner
from opweave.search.trial import EAGER

_MOST_PROGRAMS = 4
_TOO_MANY = f"shapes and settings beyond the first {_MOST_PROGRAMS}, since each CUDA graph keeps memory of its own"


class CudaWholeGraph(WholeGraph):
    lowering_class = CudaLowering

    def __init__(
        self, traced: TracedGraph, loss_position: int, context: StepContext, gpu: Gpu, optimizers: Sequence[Optimizer]
    ) -> None:
        super().__init__(traced, loss_position, context)
        self._gpu, self._optimizers = gpu, optimizers

    def _runner_for(
        self, entry: CacheEntry, bound: BoundEpilogue, inputs: list[torch.Tensor], args: Sequence[Any], order: StepOrder
    ) -> Runner | None:
        capture, key = entry.capture, (bound.epilogue, _kernel_settings())
        assert capture is not None
        if capture.has_sparse_gradients:
            raise UnschedulableError("it has sparse gradients")
        if key not in entry.runners:
            if sum(len(other.runners) for other in self.cache.table.entries.values()) == _MOST_PROGRAMS:
                self._context.fallbacks[_TOO_MANY] = None
                return None
            program = self._lowering_of(entry).program_with(bound.epilogue)
            entry.runners[key] = CudaRunner(self._gpu, program, inputs, self._context)
        runner: CudaRunner = entry.runners[key]
        if runner.trial is not EAGER and not runner.is_verified(runner.trial):
            order.request.shield.hold()
            try:
                self._verify(runner, capture, bound, inputs, args)
            except InputsRefusedError:
                del entry.runners[key]
                raise
        return runner

    def _verify(
        self,
        runner: CudaRunner,
        capture: Capture,
        bound: BoundEpilogue,
        inputs: list[torch.Tensor],
        args: Sequence[Any],
    ) -> None:
        if any(tensor.requires_grad and not are_plain_leaves([tensor]) for tensor in inputs):
            raise UnschedulableError("a tensor has hooks or a history, which checking a plan would set off")
        first_run = FirstRun(
            gpu=self._gpu,
            traced=self.traced,
            args=args,
            capture=capture,
            epilogue=bound.epilogue,
            inputs=inputs,
            updates=runner.updates,
            steps=bound.host_steps,
            optimizers=self._optimizers,
        )
        runner.verify(runner.trial, first_run)


def _kernel_settings() -> Hashable:
    """A CUDA graph keeps the kernels that these chose. The older flags for TF32 set the newer ones too."""
    backends = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return (
        *precisions,
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.matmul.allow_fp16_accumulation,
        backends.cudnn.benchmark,
        backends.cudnn.enabled,
        backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )

"""A TrainStep's work on its own rank: it sets its training code up for each call, and runs it compiled."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from opweave.api.arguments import check_schedule
from opweave.api.training_code import TrainingCode
from opweave.capture.optimizer_reader import OptimizerReader
from opweave.capture.optimizers import has_usual_zero_grad
from opweave.capture.places import name_place, place_of_error
from opweave.capture.private_api import is_compiled_in_place, moved_api
from opweave.core.errors import OpweaveError
from opweave.distributed.local import StepRequest
from opweave.jit.function_step import Function, FunctionStep, Ran
from opweave.jit.outcome import Outcome
from opweave.runtime.autocast import without_autocast
from opweave.runtime.context import Interleaver
from opweave.runtime.cuda import device
from opweave.runtime.updates import parameters_of

Result = TypeVar("Result")


class LocalStep:
    def __init__(self, function: FunctionStep, code: TrainingCode, optimizers: Sequence[Optimizer]) -> None:
        self._function, self._code, self._optimizers = function, code, optimizers
        context, gpu = function.context, device.gpu_of(code.trained_model.parameters())
        check_schedule(context.settings.schedule, on_gpu=gpu is not None)
        context.gpu = None if context.settings.parallel else gpu
        function.plain.scope = partial(_scope_for_eager, code.trained_model)
        if problem := moved_api():
            context.fall_back(problem)
        self._reader = None if problem else OptimizerReader(optimizers)
        self._fitting_view = -1  # The serial number of the latest view whose update a graph can hold.
        self._loss_scale = 1.0
        self.has_executor = False

    @property
    def settled(self) -> bool:
        return self._function.settled

    def can_hold_the_update(self) -> bool:
        """Whether it can be a part of the one graph."""
        ladder = self._function.ladder
        if self._reader is None or (ladder and not ladder.is_whole):
            return False
        view = self._reader.view()
        if not (view.are_all_native and all(map(has_usual_zero_grad, self._optimizers))):
            return False
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if any(isinstance(value, torch.Tensor) for group in groups for value in group.values()):
            return False
        if view.serial_number != self._fitting_view:
            parameters = parameters_of(self._optimizers)
            has_one_type = len({parameter.dtype for parameter in parameters}) == 1
            if any(map(is_lazy, parameters)) or not (has_one_type or self._code.max_norm is None):
                return False
            self._fitting_view = view.serial_number
        return True

    def step_in_streak(self, args: Sequence[Any], kwargs: Mapping[str, Any], began: float) -> Ran | None:
        """The whole step, if it is like the latest one. Its result is that of `TrainingCode`."""
        return self._run(self._function.run_in_streak, args, kwargs, began)

    def step(self, args: Sequence[Any], kwargs: Mapping[str, Any], began: float) -> Ran:
        self._code.optimizers = self._optimizers
        return self._run(self._step_watched_or_not, args, kwargs, began)

    def _step_watched_or_not(self, code: Function, args: Sequence[Any], kwargs: Mapping[str, Any], began: float) -> Ran:
        if self._function.takes_unwatched_call():
            return self._function.plain.run(code, args, kwargs), None
        return self._function.run(code, args, kwargs, began)

    def compute(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], request: StepRequest, interleaver: Interleaver | None
    ) -> tuple[Any, Outcome]:
        """Only `loss_fn` and the backward pass. Returns the result of `loss_fn`."""
        code, context = self._code, self._function.context
        code.optimizers = ()
        if request.loss_scale != self._loss_scale:
            self._loss_scale = request.loss_scale
            with torch.inference_mode(False):
                place = context.gpu.device if context.gpu else "cpu"
                code.loss_scale = torch.tensor(request.loss_scale, dtype=torch.float64, device=place)
        context.interleaver = interleaver
        try:
            (result, _), outcome = self._run(self._function.run, args, kwargs, time.perf_counter())
        finally:
            context.interleaver = None
        ladder = self._function.ladder
        self.has_executor = ladder is not None and ladder.compiled is not None and context.gpu is None
        # Without `captured` it begins no streak, whose calls would skip what TrainStep does after the passes.
        return result, outcome._replace(captured=None) if outcome else Outcome()

    def _run(self, run: Callable[..., Result], args: Sequence[Any], kwargs: Mapping[str, Any], began: float) -> Result:
        code = self._code
        try:
            if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
                code.autocasts = ()
                return run(code, args, kwargs, began)
            kinds, caches = filter(torch.is_autocast_enabled, ("cpu", "cuda")), torch.is_autocast_cache_enabled()
            code.autocasts = tuple((kind, torch.get_autocast_dtype(kind), caches) for kind in kinds)
            with without_autocast():
                return run(code, args, kwargs, began)
        except Exception as error:
            if not isinstance(error, OpweaveError):
                name_place(error, place_of_error(error, code.trained_model))
            raise


def _scope_for_eager(model: torch.nn.Module) -> AbstractContextManager[Any]:
    """After `model.compile()`, another backend's work must not pass for eager."""
    return torch.compiler.set_stance("force_eager") if is_compiled_in_place(model) else nullcontext()

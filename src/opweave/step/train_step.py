"""The training step that users call."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from opweave.capture.optimizers import OptimizerView, mark_stepped, update_findings, why_not_native, zero_gradients
from opweave.capture.private_api import moved_api
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.units import parse_bytes
from opweave.reports.report import Report
from opweave.runtime.cpu.executor import release_recycled_memory
from opweave.runtime.cuda.device import gpu_of
from opweave.step.arguments import check_options, check_schedule, checked_model, checked_optimizers
from opweave.step.batches import batch_size
from opweave.step.call import Call
from opweave.step.eager import EagerGradients
from opweave.step.engine import Engine, Settings
from opweave.step.interrupts import InterruptShield
from opweave.step.reporting import History, step_report
from opweave.step.results import detached
from opweave.step.updates import parameters_of, update_remaining

if TYPE_CHECKING:
    from opweave.step.parallel.ranks import Ranks
    from opweave.step.parallel.strategies import Strategy


class TrainStep:
    """One call does `zero_grad()`, `loss_fn(model, *args, **kwargs)`, `backward()`, clipping and `step()`.

    `loss_fn` returns a mean loss: alone, first in a tuple, or under "loss" in a mapping. The call returns that
    whole structure, detached. Every call is a real training step, those that profile included.

    Args:
        optimizer: One optimizer, or a list of them over disjoint parameters.
        clip_grad_norm: The most that the gradients' global norm may be.
        accumulate: Update on every n-th call, with the mean of the n gradients.
        grad_scaler: Scales the loss, and skips steps whose gradients overflow.
        schedule: "auto", "serial", "width" or "hill-climb"; on a GPU, "auto", "serial" or "multi-stream".
        threads: Cores to use; by default what affinity, quota and `torch.get_num_threads()` allow.
        memory_limit: Bytes, or a size such as "8GiB"; by default 1.25 times the ordinary peak, or 1.1 on a GPU.
        parallel: `DataParallel()`, `Pipeline(microbatches)`, `ModelParallel()` or `ParameterServer()`, under torchrun.
        timeout_s: How long to wait for a stalled rank. A single process never waits.
        strict: Raise `OpweaveError` instead of falling back to eager.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: Callable[..., Any],
        *,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        grad_scaler: torch.amp.GradScaler | None = None,
        schedule: str = "auto",
        threads: int | None = None,
        memory_limit: int | str | None = None,
        parallel: "Strategy | None" = None,
        timeout_s: float = 1800,
        strict: bool = False,
    ) -> None:
        check_options(loss_fn, clip_grad_norm, accumulate, grad_scaler, threads, timeout_s)
        limit_bytes = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
        self._optimizers = checked_optimizers(optimizer)
        self._max_norm, self._accumulate = clip_grad_norm, accumulate
        self._scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        self._engine = Engine(Settings(schedule, threads, limit_bytes, bool(strict), parallel is not None))
        self._gradients = _gradients_for(checked_model(model), loss_fn, self._engine, self._optimizers)
        self._history = History(accumulate)
        self._lock = threading.RLock()  # Threads take turns.
        self._pending = 0  # Calls since the last update.
        self._updated = False
        self._grad_norm: torch.Tensor | None = None
        self._final_report: Report | None = None
        self._release = weakref.finalize(self, self._gradients.close)  # Dynamo's caches would keep it all alive.
        self._release.atexit = False
        self._ranks: Ranks | None = None
        if parallel is not None:
            from opweave.step.parallel.joining import join_ranks
            from opweave.step.parallel.ranks import Setup

            options = {"clip_grad_norm": clip_grad_norm and float(clip_grad_norm), "accumulate": accumulate}
            options |= {"grad_scaler": self._scaler is not None, "memory_limit": limit_bytes, "strict": bool(strict)}
            parts = self._gradients.model, self._optimizers, loss_fn, self._gradients, self._engine
            self._ranks = join_ranks(parallel, Setup(*parts, timeout_s, options))

    @property
    def settled(self) -> bool:
        """True once profiling and racing are over."""
        return (self._ranks or self._gradients).settled

    @property
    def updated(self) -> bool:
        """Whether the last call, or `flush()`, changed the parameters."""
        return self._updated

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The gradients' norm before clipping at the last update; None without `clip_grad_norm`."""
        return self._grad_norm

    @property
    def is_server(self) -> bool:
        """Whether this rank is one of a `ParameterServer`'s servers, which call `serve()` instead of training."""
        return self._ranks is not None and self._ranks.is_server

    def serve(self) -> None:
        """Serve weights until every worker has closed. Afterwards this rank has the final model and optimizer state."""
        if self._ranks is None or not self._ranks.is_server:
            raise OpweaveError("Only a ParameterServer's first ranks serve: write `if step.is_server: step.serve()`.")
        if self._final_report is None:
            self._ranks.synchronize(closing=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._final_report is not None:
                raise OpweaveError("This TrainStep is closed. Make a new one to go on training.")
            train = self._train_with_ranks if self._ranks else self._train
            if not torch.are_deterministic_algorithms_enabled():
                return train(args, kwargs)
            with self._engine.deterministic_threads():
                return train(args, kwargs)

    def _start_call(self) -> None:
        self._updated = False
        if self._pending == 0:
            for optimizer in self._optimizers:
                zero_gradients(optimizer)

    def _train_with_ranks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began, ranks, was_settled = time.perf_counter(), self._ranks, self.settled
        assert ranks is not None
        with InterruptShield() as shield, ranks.working():
            self._start_call()
            ranks.begin_call()
            call = Call(self._loss_scale(), None, self._max_norm, shield)
            result = ranks.compute(args, kwargs, call, updating=self._pending + 1 == self._accumulate)
            shield.hold()
            self._pending += 1
            if self._pending == self._accumulate:
                self._update(call)
        return self._end_call(args, kwargs, call, began, was_settled, result)

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began = time.perf_counter()
        self._start_call()
        in_graph = self._gradients.updates_in_graph and self._accumulate == 1 and self._scaler is None
        with InterruptShield() as shield:
            call = Call(
                self._loss_scale(), OptimizerView(self._optimizers) if in_graph else None, self._max_norm, shield
            )
            result = self._gradients.compute(args, kwargs, call)
            step_s = time.perf_counter() - began
            shield.hold()
            self._pending += 1
            if self._pending == self._accumulate:
                self._update(call)
        if self._accumulate == 1:  # Otherwise only some calls update, and they would not compare.
            step_s = time.perf_counter() - began
        was_settled = self.settled
        self._gradients.finished(args, kwargs, call, step_s)
        return self._end_call(args, kwargs, call, began, was_settled, result)

    def _end_call(self, args: Any, kwargs: Any, call: Call, began: float, was_settled: bool, result: Any) -> Any:
        if not was_settled:
            self._history.batch_size = batch_size(args, kwargs)
        self._history.add(call, began, time.perf_counter(), call.setting_up or not was_settled)
        return detached(result)

    def flush(self) -> None:
        """Update with the mean of what has accumulated so far, if anything has."""
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        self._updated = False
        if not self._pending:
            return
        with InterruptShield() as shield, torch.no_grad(), self._ranks.working() if self._ranks else nullcontext():
            shield.hold()
            if self._ranks:
                self._ranks.begin_flush()
            for parameter in parameters_of(self._optimizers):
                if parameter.grad is not None:
                    parameter.grad.mul_(self._accumulate / self._pending)
            self._update(Call(1.0, None, self._max_norm, shield))

    def _loss_scale(self) -> float:
        if self._scaler is None:
            return 1 / self._accumulate
        return (
            float(self._scaler.scale(torch.ones((), device=parameters_of(self._optimizers)[0].device)))
            / self._accumulate
        )

    def _update(self, call: Call) -> None:
        self._pending = 0
        torch.clear_autocast_cache()  # Around a whole loop, autocast would go on using casts of the old weights.
        if self._ranks:
            self._ranks.combine(call, plain_update=self._max_norm is None and self._scaler is None)
        if call.updated_elsewhere or (call.all_updated and not any(map(why_not_native, self._optimizers))):
            for optimizer in self._optimizers:
                mark_stepped(optimizer)
            self._grad_norm, self._updated = call.grad_norm, True
            return
        with torch.autocast("cpu", enabled=False):
            for optimizer in self._optimizers if self._scaler else ():
                self._scaler.unscale_(optimizer)  # type: ignore[union-attr]
            self._grad_norm = call.grad_norm
            if self._max_norm is not None and call.grad_norm is None:
                self._grad_norm = torch.nn.utils.clip_grad_norm_(parameters_of(self._optimizers), self._max_norm)
            try:
                self._updated = self._step_with_scaler(self._scaler, call) if self._scaler else self._step(call)
            except Exception as error:
                error.add_note("opweave: raised while updating, so the step may be partly applied.")
                raise

    def _step(self, call: Call) -> bool:
        native = self._gradients.native and not call.plain_eager
        by_kernel, by_optimizer = update_remaining(self._optimizers, call.updated, native)
        call.scheduled_ops += by_kernel if call.scheduled_ops else 0
        call.eager_ops += by_optimizer
        return True

    def _step_with_scaler(self, scaler: torch.amp.GradScaler, call: Call) -> bool:
        scale = scaler.get_scale()
        for optimizer in self._optimizers:
            scaler.step(optimizer)
        scaler.update()
        call.eager_ops += len(parameters_of(self._optimizers))
        return bool(scaler.get_scale() >= scale)  # It shrinks exactly when a step was skipped.

    def report(self) -> Report:
        """What scheduling has gained so far, and what ran eagerly. Print it, or use `save` or `to_dict`."""
        with self._lock:
            return self._report()

    def _report(self) -> Report:
        if self._final_report is not None:
            return self._final_report
        reasons = [
            f"optimizer: {reason}"
            for reason in map(why_not_native, self._optimizers if self._gradients.native else ())
            if reason
        ]
        if self._scaler:
            reasons.append("optimizer: the gradient scaler calls its step()")
        updates = update_findings(self._optimizers)
        report = self._gradients.described(step_report(self._gradients, self._engine, self._history, reasons, updates))
        return self._ranks.described(report) if self._ranks else report

    def save_profile(self, path: FilePath) -> None:
        """Write the step's graph with its measured costs."""
        self.report().save_profile(path)

    def save_trace(self, path: FilePath) -> None:
        """Write the latest scheduled step as a Chrome trace, for Perfetto."""
        self.report().save_trace(path)

    def synchronize(self) -> None:
        """Finish deferred work, and make the model and optimizer whole. Every rank calls it."""
        with self._lock:
            if self._ranks and self._final_report is None:
                self._ranks.synchronize()

    def close(self) -> None:
        """Synchronize, and release threads and memory. The report stays; accumulated gradients are not applied."""
        with self._lock:
            self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._final_report is not None:
            return
        self._final_report, used_executor = self.report(), self._gradients.native
        try:
            if self._ranks:
                self._ranks.close(error)
                if self._ranks.is_server:  # It may only now have served.
                    self._final_report = self._ranks.described(self._final_report)
        finally:
            self._release()
            if used_executor:
                release_recycled_memory()

    def __enter__(self) -> "TrainStep":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            self._close(error)


def _gradients_for(
    model: torch.nn.Module, loss_fn: Callable[..., Any], engine: Engine, optimizers: Sequence[Optimizer]
) -> EagerGradients:
    gpu = gpu_of(model)
    check_schedule(engine.settings.schedule, on_gpu=gpu is not None)
    if problem := moved_api():
        engine.fall_back(problem)
        return EagerGradients(model, loss_fn)

    if gpu and not engine.settings.parallel:
        from opweave.step.gpu.gradients import GpuGradients

        return GpuGradients(model, loss_fn, engine, gpu, optimizers)

    from opweave.step.gradients import Gradients

    return Gradients(model, loss_fn, engine, optimizers)

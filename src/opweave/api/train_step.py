"""The training step that users call."""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from opweave.api.arguments import check_options, checked_model, checked_optimizers
from opweave.api.local_step import LocalStep
from opweave.api.training_code import TrainingCode
from opweave.api.updater import Updater
from opweave.capture.size_watch import SizeWatch, is_slow_to_trace
from opweave.capture.tracing_time import tracing
from opweave.core.errors import OpweaveError
from opweave.core.files import FilePath
from opweave.core.units import parse_bytes
from opweave.distributed.local import Applied, StepRequest
from opweave.distributed.meta_weights import MetaWeights
from opweave.formats.records import StepOptions
from opweave.jit.function_step import FunctionStep
from opweave.jit.outcome import Outcome
from opweave.jit.reporting import memory_of
from opweave.reports.report import Report
from opweave.runtime.context import Settings
from opweave.runtime.cpu.release import release_leftovers
from opweave.runtime.eager import EagerRunner
from opweave.runtime.results import detached
from opweave.search.trial import EAGER

if TYPE_CHECKING:
    from opweave.api.checkpoints import Checkpoints
    from opweave.distributed.ranks import Ranks
    from opweave.distributed.strategies import Strategy

_CLOSED = "This TrainStep is closed. Make a new one to go on training."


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
        weights: A safetensors file, or a folder of them, with the values of the parameters on the meta device.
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
        weights: FilePath | None = None,
        timeout_s: float = 1800,
        strict: bool = False,
    ) -> None:
        check_options(loss_fn, clip_grad_norm, accumulate, grad_scaler, threads, timeout_s)
        limit_bytes = None if memory_limit is None else parse_bytes(memory_limit, "memory_limit")
        optimizers = checked_optimizers(optimizer)
        model = checked_model(model)
        meta_weights = MetaWeights(model, optimizers, weights)
        if parallel is None and meta_weights.problem:
            raise OpweaveError(meta_weights.problem)
        self._accumulate = accumulate
        self._updater = updater = Updater(optimizers, clip_grad_norm, grad_scaler)
        self._may_be_one_graph = accumulate == 1 and updater.scaler is None and parallel is None
        settings = Settings(schedule, threads, limit_bytes, bool(strict), parallel is not None, for_train_step=True)
        self._model, self._loss_fn = model, loss_fn
        self._options = StepOptions(
            clip_grad_norm=None if clip_grad_norm is None else min(float(clip_grad_norm), sys.float_info.max),
            grad_scaler=updater.scaler is not None,
            schedule=schedule,  # type: ignore[arg-type]
            threads=None if threads is None else int(threads),
            memory_limit=limit_bytes,
            strict=bool(strict),
        )
        self._function = function = FunctionStep(settings, accumulate, SizeWatch() if is_slow_to_trace(model) else None)
        self._context, self._lock = function.context, function.lock
        self._local = LocalStep(function, TrainingCode(model, loss_fn, clip_grad_norm), optimizers)
        self._pending = 0  # Calls since the last update.
        self._final_report: Report | None = None
        # The model or `loss_fn` may refer to this step, so the finaliser must not hold them.
        self._release = weakref.finalize(self, _release, weakref.ref(function))
        self._release.atexit = False
        self._ranks: Ranks | None = None
        if parallel is None:
            meta_weights.read_all()
        else:
            from opweave.distributed.joining import join_ranks
            from opweave.distributed.ranks import Setup

            options = {
                "clip_grad_norm": clip_grad_norm and float(clip_grad_norm),
                "accumulate": accumulate,
                "grad_scaler": updater.scaler is not None,
                "memory_limit": limit_bytes,
                "strict": bool(strict),
            }
            setup = Setup(model, optimizers, loss_fn, self._local, self._context, timeout_s, options, meta_weights)
            self._ranks = join_ranks(parallel, setup)

    @property
    def settled(self) -> bool:
        """True once a winner stands. It may still be raced again, if times change."""
        return (self._ranks or self._local).settled

    @property
    def updated(self) -> bool:
        """Whether the last call, or `flush()`, changed the parameters."""
        return self._updater.updated

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The gradients' norm before clipping at the last update; None without `clip_grad_norm`."""
        return self._updater.grad_norm

    @property
    def is_server(self) -> bool:
        """Whether this rank is one of a `ParameterServer`'s servers, which call `serve()` instead of training."""
        return self._ranks is not None and self._ranks.is_server

    @property
    def replica(self) -> int:
        """Which of the `replicas` different batches this rank takes: the `rank` of a `DistributedSampler`."""
        return self._ranks.replica if self._ranks else 0

    @property
    def replicas(self) -> int:
        """How many different batches a call takes over all ranks."""
        return self._ranks.replicas if self._ranks else 1

    def serve(self) -> None:
        """Serve weights until every worker has closed. Afterwards this rank has the final model and optimizer state."""
        if self._ranks is None or not self._ranks.is_server:
            raise OpweaveError("Only a ParameterServer's first ranks serve: write `if step.is_server: step.serve()`.")
        if self._final_report is None:
            self._ranks.synchronize(closing=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._final_report is not None:
                raise OpweaveError(_CLOSED)
            began, function, updater = time.perf_counter(), self._function, self._updater
            updater.updated = False
            whole = function.streak and self._local.step_in_streak(args, kwargs, began)
            if not whole and self._may_be_one_graph and self._local.can_hold_the_update():
                whole = self._local.step(args, kwargs, began)
            if whole:
                (result, updater.grad_norm), outcome = whole
                updater.updated = True
                torch.clear_autocast_cache()  # Around a whole loop, autocast would keep casts of the old weights.
            elif torch.are_deterministic_algorithms_enabled():
                with self._context.deterministic_threads():
                    result, outcome = self._train_in_parts(args, kwargs)
            else:
                result, outcome = self._train_in_parts(args, kwargs)
            if outcome:
                kind = "training" if self._model.training else "training in eval mode"
                function.book(outcome._replace(kind=kind), args, kwargs, began, self.settled)
                if whole:
                    function.step_aside_if_beaten(outcome)
            return detached(result)

    def _train_in_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Outcome]:
        """The passes are compiled, and the update follows them."""
        ranks, updater = self._ranks, self._updater
        with self._context.shield as shield, ranks.working() if ranks else nullcontext():
            if ranks:
                ranks.begin_call()
            if self._pending == 0:
                updater.zero_gradients()
            request = StepRequest(updater.loss_scale() / self._accumulate, updater.max_norm)
            if ranks:
                result, outcome = ranks.compute(args, kwargs, request, self._pending + 1 == self._accumulate)
            else:
                result, outcome = self._local.compute(args, kwargs, request, None)
            shield.hold()
            self._pending += 1
            if self._pending < self._accumulate:
                return result, outcome
            began = time.perf_counter()
            counts = self._update(with_kernel=outcome.arm is not EAGER and bool(outcome.scheduled_ops or outcome.arm))
            seconds = time.perf_counter() - began
        is_raced = self._accumulate == 1 and not ranks  # Calls must compare, and not all update.
        return result, outcome.with_update(*counts, seconds if is_raced else 0.0, seconds)

    def _update(self, with_kernel: bool) -> tuple[int, int]:
        self._pending = 0
        updater, applied = self._updater, Applied()
        if self._ranks:
            is_plain_update = updater.max_norm is None and updater.scaler is None
            applied = self._ranks.combine(updater.max_norm, is_plain_update)
        return updater.finish(applied, with_kernel and self._local.has_executor)

    def flush(self) -> None:
        """Update with the mean of what has accumulated so far, if anything has."""
        with self._lock:
            self._updater.updated = False
            if not self._pending:
                return
            with (
                self._context.shield as shield,
                torch.no_grad(),
                self._ranks.working() if self._ranks else nullcontext(),
            ):
                shield.hold()
                if self._ranks:
                    self._ranks.begin_flush()
                self._updater.scale_gradients(self._accumulate / self._pending)
                self._update(with_kernel=True)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """`loss_fn` without gradients, in the mode that the model is in.

        Under `Pipeline` and `ModelParallel` every rank calls it, and nothing is gathered.
        """
        with self._lock:
            self._require_available("evaluate")
            result = (self._ranks or EagerRunner(self._model, self._loss_fn)).evaluate(args, kwargs)
            tracing.claim()  # It is no training call's.
            return detached(result)

    def save_checkpoint(self, folder: FilePath) -> None:
        """Write the model, the optimizers and the generators to a folder or URL. Every rank calls it."""
        with self._lock:
            is_closed = self._final_report is not None
            if not is_closed or (self._ranks and not self._ranks.stays_apart):
                self._require_available("save_checkpoint")
            if self._pending and not is_closed:
                raise OpweaveError(
                    f"A checkpoint cannot hold the gradients of {self._pending} of {self._accumulate} calls. "
                    "Save when step.updated is true, or after flush()."
                )
            self._checkpoints().save(folder)

    def load_checkpoint(self, folder: FilePath) -> None:
        """Resume from a checkpoint of any strategy and number of ranks. Every rank calls it."""
        with self._lock:
            self._require_available("load_checkpoint")
            self._checkpoints().load(folder)
            self._pending = 0

    def _checkpoints(self) -> "Checkpoints":
        from opweave.api.checkpoints import Checkpoints

        return Checkpoints(self._model, self._updater.optimizers, self._updater.scaler, self._ranks)

    def _require_available(self, method: str) -> None:
        if self._final_report is not None:
            raise OpweaveError(_CLOSED)
        if self._ranks and self._ranks.has_servers:
            raise OpweaveError(f"A ParameterServer has no {method}(). Use the model and the optimizer themselves.")

    def report(self) -> Report:
        """What scheduling has gained so far, and what ran eagerly. Print it, or use `save` or `to_dict`."""
        with self._lock:
            return self._final_report or self._report()

    def _report(self) -> Report:
        model, updater = self._model, self._updater
        report = self._function.report_with(updater.reasons_for_eager(self._local.has_executor), updater.optimizers)
        tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        report = replace(report, tensor_names=tuple(name for name, _ in tensors), options=self._options)
        if not self._ranks:  # A rank may hold only a part.
            report = replace(report, memory=memory_of(model, updater.optimizers))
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
            if self._ranks and (self._final_report is None or self._ranks.stays_apart):
                self._ranks.synchronize()

    def close(self) -> None:
        """Synchronize, and release threads and memory. The report stays; accumulated gradients are not applied.

        A model that came from the meta device is not made whole; `save_checkpoint()` and `synchronize()` still work.
        """
        with self._lock:
            self._close(None)

    def _close(self, error: BaseException | None) -> None:
        if self._final_report is not None:
            return
        self._final_report = self.report()
        try:
            if self._ranks:
                self._ranks.close(error)
                if self._ranks.is_server:  # It may only now have served.
                    self._final_report = self._ranks.described(self._final_report)
        finally:
            self._release()

    def __enter__(self) -> "TrainStep":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._lock:
            self._close(error)


def _release(reference: "weakref.ref[FunctionStep]") -> None:
    """Without waiting for the garbage collector, unless that is what found the step."""
    if function := reference():
        function.release()
    release_leftovers()
